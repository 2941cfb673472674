#include "client/bench/trace_values.h"

#include "base/math.h"
#include "client/bench/workload.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

enum { MAX_VALUE = 80 };
static const char digits[] = "0123456789";

static size_t space_size(const char *at, size_t room) {
    static const char *const spaces[] = {" ", "\t", "\xc2\xa0", "\xe2\x80\xaf", "\xe2\x80\x8b", "\xef\xbb\xbf"};
    for (size_t i = 0; i < PD_COUNT(spaces); i++)
        if (room && *at == spaces[i][0] && strlen(spaces[i]) <= room && memcmp(at, spaces[i], strlen(spaces[i])) == 0)
            return strlen(spaces[i]);
    return 0;
}

pd_str pd_trace_trim(pd_str text) {
    size_t start = 0, end = 0;
    for (size_t at = 0; at < text.size;) {
        size_t space = space_size(text.data + at, text.size - at);
        if (!space && !end) start = at;
        at += space ? space : 1;
        if (!space) end = at;
    }
    return (pd_str){text.data + start, end - start};
}

/* Every kind of space becomes a plain one. A spreadsheet's mark for "this is text" goes. */
static bool copy_plain(pd_str text, char out[MAX_VALUE]) {
    text = pd_trace_trim(text);
    if (!text.size || text.size >= MAX_VALUE || memchr(text.data, 0, text.size)) return false;
    for (size_t at = text.data[0] == '\''; at < text.size;) {
        size_t space = space_size(text.data + at, text.size - at);
        *out++ = (char)(space ? ' ' : text.data[at]);
        at += space ? space : 1;
    }
    *out = 0;
    return true;
}

/* The mark between thousands, if the text starts as 1,234 or 12 345 do. */
static char group_mark(const char *text) {
    size_t lead = strspn(text, digits);
    if (lead < 1 || lead > 3 || text[0] == '0' || !text[lead] || !strchr(",.' ", text[lead])) return 0;
    return (char)(strspn(text + lead + 1, digits) == 3 && !strpbrk(text, "eE") ? text[lead] : 0);
}

/* Drops each `mark` that three digits follow, and takes a comma that is left as the decimal point. */
static bool read_number(const char *text, char mark, double *value) {
    char plain[MAX_VALUE], *to = plain, *end = NULL;
    for (const char *at = text; *at; at++)
        if (*at != mark || strspn(at + 1, digits) != 3) *to++ = (char)(*at == ',' ? '.' : *at);
    *to = 0;
    *value = strtod(plain, &end);
    return end != plain && !*end && isfinite(*value) && !strpbrk(plain, "xX");
}

const char *pd_trace_read_count(pd_str text, uint32_t *count) {
    char plain[MAX_VALUE] = "";
    double value = 0;
    if (!pd_trace_trim(text).size) return "is empty";
    if (!copy_plain(text, plain) || !read_number(plain, group_mark(plain), &value)) return "is not a number";
    /* 1.234 cannot be a count of tokens unless the point marks thousands, but 2.000 can. */
    const char *point = strchr(plain, '.');
    if (group_mark(plain) == '.' && strcmp(point, ".000") == 0) return "is ambiguous: write it without the point";
    if (value < 0) return "is negative";
    if (value != floor(value)) return "is not a whole number";
    if (value > PD_BENCH_MAX_TOKENS) return "is too large";
    *count = (uint32_t)value;
    return NULL;
}

static bool read_int(const char **at, size_t min_digits, size_t max_digits, int *value) {
    size_t length = PD_MIN(strspn(*at, digits), max_digits);
    if (length < min_digits) return false;
    for (*value = 0; length--;) *value = *value * 10 + *(*at)++ - '0';
    return true;
}

static bool take(const char **at, const char *word) {
    if (strncasecmp(*at, word, strlen(word)) != 0) return false;
    *at += strlen(word);
    return true;
}

/* A whole name or its first three letters or more. Returns its position from 1, or 0. */
static int take_name(const char **at, const char *const *names, int n_names) {
    size_t length = 0;
    while (isalpha((unsigned char)(*at)[length])) length++;
    for (int i = 0; i < n_names && length >= 3; i++)
        if (strncasecmp(*at, names[i], length) == 0) {
            *at += length;
            return i + 1;
        }
    return 0;
}

typedef struct {
    int value;
    size_t n_digits; /* 0 for the name of a month */
} date_part;

static bool read_date_part(const char **at, date_part *part) {
    static const char *const months[] = {"january", "february", "march",     "april",   "may",      "june",
                                         "july",    "august",   "september", "october", "november", "december"};
    *at += strspn(*at, "-/., ");
    *part = (date_part){take_name(at, months, PD_COUNT(months)), 0};
    if (part->value) return true;
    part->n_digits = strspn(*at, digits);
    if (part->n_digits > 4 || !read_int(at, 1, 4, &part->value)) return false;
    (void)(take(at, "st") || take(at, "nd") || take(at, "rd") || take(at, "th"));
    return true;
}

static bool read_date(const char **at, pd_trace_time *time) {
    static const char *const days[] = {"monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"};
    take_name(at, days, PD_COUNT(days));
    if (strspn(*at, digits) == 8)
        return read_int(at, 4, 4, &time->year) && read_int(at, 2, 2, &time->month) && read_int(at, 2, 2, &time->day);
    date_part parts[3];
    if (!read_date_part(at, &parts[0])) return false;
    bool is_dotted = **at == '.';
    if (!read_date_part(at, &parts[1]) || !read_date_part(at, &parts[2]) || !parts[2].n_digits) return false;
    bool year_first = parts[0].n_digits == 4;
    bool day_first = !year_first && parts[0].n_digits && (!parts[1].n_digits || is_dotted);
    time->year = year_first ? parts[0].value : parts[2].value + (parts[2].n_digits <= 2 ? 2000 : 0);
    time->month = parts[year_first || day_first].value;
    time->day = parts[year_first ? 2 : !day_first].value;
    time->may_swap = !year_first && !day_first && parts[0].n_digits;
    return true;
}

static bool read_clock(const char **at, double *seconds) {
    int hour = 0, minute = 0, second = 0;
    bool is_compact = strspn(*at, digits) == 6;
    if (!read_int(at, 1, 2, &hour) || !(is_compact || take(at, ":")) || !read_int(at, 2, 2, &minute)) return false;
    bool has_seconds = is_compact || take(at, ":");
    if (has_seconds && !read_int(at, 2, 2, &second)) return false;
    double fraction = 0, unit = 1;
    if (has_seconds && (take(at, ".") || take(at, ",")))
        for (int digit = 0; read_int(at, 1, 1, &digit); unit *= 10) fraction = fraction * 10 + digit;
    *at += strspn(*at, " ");
    bool is_pm = take(at, "pm") || take(at, "p.m.");
    if (is_pm || take(at, "am") || take(at, "a.m.")) {
        if (hour < 1 || hour > 12) return false;
        hour = hour % 12 + (is_pm ? 12 : 0);
    }
    *seconds = hour * 3600 + minute * 60 + second + fraction / unit;
    return hour < 24 && minute < 60 && second <= 60;
}

static bool read_offset(const char **at, double *seconds) {
    *at += strspn(*at, " ");
    (void)(take(at, "z") || take(at, "utc") || take(at, "gmt"));
    int sign = take(at, "+") ? 1 : take(at, "-") ? -1 : 0, hours = 0, minutes = 0;
    if (!sign) return true;
    if (!read_int(at, 1, 2, &hours)) return false;
    if ((take(at, ":") || **at) && !read_int(at, 2, 2, &minutes)) return false;
    *seconds -= sign * (hours * 3600 + minutes * 60);
    return hours < 24 && minutes < 60;
}

bool pd_trace_read_time(pd_str text, pd_trace_time *time) {
    *time = (pd_trace_time){0};
    char plain[MAX_VALUE] = "";
    if (!copy_plain(text, plain)) return false;
    time->is_number = read_number(plain, 0, &time->seconds);
    if (time->is_number) return true;
    const char *at = plain;
    if (at[strspn(at, digits)] != ':') {
        if (!read_date(&at, time)) return false;
        at += strspn(at, " ,Tt_");
        if (take(&at, "at ")) at += strspn(at, " ");
    }
    return read_clock(&at, &time->seconds) && read_offset(&at, &time->seconds) && !*at;
}

bool pd_trace_day_number(int year, int month, int day, int64_t *number) {
    struct tm date = {.tm_year = year - 1900, .tm_mon = month - 1, .tm_mday = day};
    *number = timegm(&date) / 86400;
    return date.tm_mon == month - 1 && date.tm_mday == day; /* timegm carries what overflows */
}
