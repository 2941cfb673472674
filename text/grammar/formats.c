/* Each pattern is the usual part of its format, so that strict and lenient parsers both take what it matches. */
#include "text/grammar/formats.h"

#include "base/math.h"

#define YEAR "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define DAY "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(" YEAR "-" DAY "|([0-9]{2}" FOURTH "|" FOURTH "00)-02-29)"
#define MINUTE "([01][0-9]|2[0-3]):[0-5][0-9]"
#define CLOCK MINUTE ":[0-5][0-9](\\.[0-9]{1,9})?"
#define ZONE "(Z|[-+]" MINUTE ")"

#define N "[0-9]{1,5}"
#define HOURS "T(?=[0-9])(" N "H)?(" N "M)?(" N "S)?"
#define DURATION "P(" N "W|(?=[0-9T])(" N "Y)?(" N "M)?(" N "D)?(" HOURS ")?)"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define RFC_VARIANT "[89abAB]"

#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(max_more) "(" GROUP "(:" GROUP "){0," #max_more "})?"
#define SPLIT(before, after) "|" GROUPS(before) "::" GROUPS(after)
#define IPV6_SPLITS SPLIT(0, 5) SPLIT(1, 4) SPLIT(2, 3) SPLIT(3, 2) SPLIT(4, 1) SPLIT(5, 0)
#define IPV6 "(" GROUP "(:" GROUP "){7}|::" GROUPS(6) "|" GROUPS(6) "::" IPV6_SPLITS ")"

/* Counting a label's length here would take a mask for each count, so the whole string's is bounded instead. */
#define LABEL_REST "(-?[a-zA-Z0-9])*"
#define LABEL "[a-zA-Z0-9]" LABEL_REST
#define HOST "(" LABEL "\\.)*[a-zA-Z]" LABEL_REST
#define ATOM "[a-zA-Z0-9_%+'-]+"
#define EMAIL ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[a-zA-Z]{2,}"

#define PORT ":([0-9]{1,4}|[1-5][0-9]{4})"
#define PATH_PART "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%" HEX "{2})"
#define QUERY "(\\?(" PATH_PART "|[/?])*)?(#(" PATH_PART "|[/?])*)?"
#define PATH "(/" PATH_PART "*)*" QUERY
#define SCHEME "(https?|wss?|s?ftp|ssh|git|s3|postgres(ql)?|mysql|redis|mongodb|amqps?)"
#define URI SCHEME "://(" HOST "|" IPV4 ")(" PORT ")?" PATH "|(mailto:|tel:|urn:|file:///)" PATH_PART "+" PATH

#define BASE64(digit) "(" digit "{4})*(" digit "[AQgw]==|" digit "{2}[AEIMQUYcgkosw048]=)?"

static const pd_format formats[] = {
    {"date", DATE, 0, NULL},
    {"time", CLOCK ZONE, 0, "^(?:[01]\\d|2[0-3]):[0-5]\\d"},
    {"date-time", DATE "T" CLOCK ZONE, 0, NULL},
    {"duration", DURATION, 0, NULL},
    {"uuid", UUID(HEX, HEX), 0, NULL},
    {"uuid1", UUID("1", RFC_VARIANT), 0, NULL},
    {"uuid3", UUID("3", RFC_VARIANT), 0, NULL},
    {"uuid4", UUID("4", RFC_VARIANT), 0, NULL},
    {"uuid5", UUID("5", RFC_VARIANT), 0, NULL},
    {"uuid6", UUID("6", RFC_VARIANT), 0, NULL},
    {"uuid7", UUID("7", RFC_VARIANT), 0, NULL},
    {"uuid8", UUID("8", RFC_VARIANT), 0, NULL},
    {"ipv4", IPV4, 0, NULL},
    {"ipv6", IPV6, 0, NULL},
    {"ipvanyaddress", IPV4 "|" IPV6, 0, NULL},
    {"hostname", HOST, 63, NULL},
    {"email", EMAIL, 64, NULL},
    {"uri", URI, 0, NULL},
    {"uri-reference", URI "|(/" PATH_PART "+)+/?" QUERY, 0, NULL},
    {"base64", BASE64("[A-Za-z0-9+/]"), 0, NULL},
    {"byte", BASE64("[A-Za-z0-9+/]"), 0, NULL},
    {"base64url", BASE64("[A-Za-z0-9_-]"), 0, "^[A-Za-z0-9_-]*$"},
    {"binary", NULL, 0, NULL},
    {"password", NULL, 0, NULL},
    {"path", NULL, 0, NULL},
    {"file-path", NULL, 0, NULL},
    {"directory-path", NULL, 0, NULL},
};

const pd_format *pd_format_find(pd_str name) {
    for (size_t i = 0; i < PD_COUNT(formats); i++)
        if (pd_str_is(name, formats[i].name)) return &formats[i];
    return NULL;
}

bool pd_format_is_lacking(pd_str name) {
    static const char *const names[] = {"idn-email",    "idn-hostname",          "iri",   "iri-reference",
                                        "json-pointer", "relative-json-pointer", "regex", "uri-template"};
    for (size_t i = 0; i < PD_COUNT(names); i++)
        if (pd_str_is(name, names[i])) return true;
    return false;
}

int pd_format_integer_bits(pd_str name, bool *is_signed) {
    static const char *const names[] = {"int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"};
    for (size_t i = 0; i < PD_COUNT(names); i++) {
        *is_signed = i % 2 == 0;
        if (pd_str_is(name, names[i])) return 8 << i / 2;
    }
    return 0;
}
