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
#define HOURS "T(" N "H(" N "M(" N "S)?)?|" N "M(" N "S)?|" N "S)"
#define DURATION "P((" N "Y(" N "M(" N "D)?)?|" N "M(" N "D)?|" N "D)(" HOURS ")?|" HOURS "|" N "W)"

#define HEX "[0-9a-fA-F]"
#define UUID(version, variant) HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define RFC_VARIANT "[89abAB]"

#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(max_more) "(" GROUP "(:" GROUP "){0," #max_more "})?"
#define IPV6                                                                                                 \
    "(" GROUP "(:" GROUP                                                                                     \
    "){7}|::" GROUPS(6) "|" GROUPS(0) "::" GROUPS(5) "|" GROUPS(1) "::" GROUPS(4) "|" GROUPS(2) "::" GROUPS( \
        3) "|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(4) "::" GROUPS(1) "|" GROUPS(5) "::" GROUPS(0) "|" GROUPS(6) "::)"

#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9]|-[a-zA-Z0-9]){0,30}"
#define TOP_LABEL "[a-zA-Z]{2,24}"
#define HOST "(" LABEL "\\.){0,3}[a-zA-Z]([a-zA-Z0-9]|-[a-zA-Z0-9]){0,24}"
#define MAILBOX "[a-zA-Z0-9_%+'-]{1,32}(\\.[a-zA-Z0-9_%+'-]{1,15}){0,2}"
#define EMAIL MAILBOX "@(" LABEL "\\.){1,3}" TOP_LABEL

#define PORT ":([0-9]{1,4}|[1-5][0-9]{4})"
#define PATH_PART "([a-zA-Z0-9._~!$&'()*+,;=:@-]|%" HEX "{2})"
#define QUERY "(\\?(" PATH_PART "|[/?])*)?(#(" PATH_PART "|[/?])*)?"
#define PATH "(/" PATH_PART "*)*" QUERY
#define URI \
    "(https?|wss?|s?ftp|ssh|git|s3|postgres(ql)?|mysql|redis|mongodb|amqps?)://(" HOST "|" IPV4 ")(" PORT ")?" PATH

#define BASE64(digit) "(" digit "{4})*(" digit "[AQgw]==|" digit "{2}[AEIMQUYcgkosw048]=)?"

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", DATE},
    {"time", CLOCK ZONE},
    {"date-time", DATE "T" CLOCK ZONE},
    {"duration", DURATION},
    {"uuid", UUID(HEX, HEX)},
    {"uuid1", UUID("1", RFC_VARIANT)},
    {"uuid3", UUID("3", RFC_VARIANT)},
    {"uuid4", UUID("4", RFC_VARIANT)},
    {"uuid5", UUID("5", RFC_VARIANT)},
    {"uuid7", UUID("7", RFC_VARIANT)},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"ipvanyaddress", IPV4 "|" IPV6},
    {"hostname", HOST},
    {"email", EMAIL},
    {"uri", URI},
    {"uri-reference", URI "|(/" PATH_PART "+)+/?" QUERY},
    {"base64", BASE64("[A-Za-z0-9+/]")},
    {"byte", BASE64("[A-Za-z0-9+/]")},
    {"base64url", BASE64("[A-Za-z0-9_-]")},
    {"binary", NULL},
    {"password", NULL},
    {"path", NULL},
    {"file-path", NULL},
    {"directory-path", NULL},
};

bool pd_format_find(pd_str name, const char **pattern) {
    for (size_t i = 0; i < PD_COUNT(formats); i++) {
        if (!pd_str_is(name, formats[i].name)) continue;
        *pattern = formats[i].pattern;
        return true;
    }
    return false;
}
