/* A command is a table: its operands and flags, and the field of its options struct that each one fills. Parsing and
 * --help both come from that table.
 *
 *   typedef struct { const char *model; uint32_t port; bool caching; } options;
 *   static const pd_flag listening[] = {
 *       {"port", PD_FIELD(options, port), .help = "0 picks a free port", .preset = "8000", .max = 65535},
 *       {0},
 *   };
 *   const pd_command pd_example_command = {
 *       .name = "example", .summary = "Show the shape of a command", .options_size = sizeof(options), .run = run,
 *       .operands = (const pd_flag[]){{"MODEL", PD_FIELD(options, model), .required = true, .help = "..."}, {0}},
 *       .groups = (const pd_flag_group[]){{"Listening", listening}, {0}},
 *   };
 *
 * Users write `--flag value` or `--flag=value`, with dashes or underscores, and `--no-flag` to turn a switch off. The
 * last value wins. Whole numbers take the suffixes k, m, g (powers of 1000) and K, M, G (powers of 1024), and
 * before a suffix a fraction: 25.6k. A flag that is left out is read from its variable: PAGED_MAX_TOKENS for
 * --max-tokens. */
#ifndef PD_CLI_FLAGS_H
#define PD_CLI_FLAGS_H

#include "base/status.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

/* The values of a repeatable flag, in order. They last until pd_flags_release. */
typedef struct {
    const char **items;
    size_t count;
} pd_text_list;

/* For numbers where no value can stand for "left out". */
typedef struct {
    bool given;
    int64_t value;
} pd_optional_int;

typedef struct {
    bool given;
    double value;
} pd_optional_real;

typedef enum {
    PD_FIELD_SWITCH,
    PD_FIELD_TEXT,
    PD_FIELD_TEXT_LIST,
    PD_FIELD_U32,
    PD_FIELD_U64,
    PD_FIELD_OPTIONAL_INT,
    PD_FIELD_REAL,
    PD_FIELD_OPTIONAL_REAL,
} pd_field_type;

/* The field's C type decides what the flag takes. An enum counts as uint32_t. */
/* clang-format off */
#define PD_FIELD(options, member)                                   \
    .offset = offsetof(options, member),                            \
    .type = _Generic(((options *)0)->member,                        \
                     bool: PD_FIELD_SWITCH,                         \
                     const char *: PD_FIELD_TEXT,                   \
                     pd_text_list: PD_FIELD_TEXT_LIST,              \
                     uint32_t: PD_FIELD_U32,                        \
                     uint64_t: PD_FIELD_U64,                        \
                     pd_optional_int: PD_FIELD_OPTIONAL_INT,        \
                     double: PD_FIELD_REAL,                         \
                     pd_optional_real: PD_FIELD_OPTIONAL_REAL)
/* clang-format on */

typedef struct {
    const char *name; /* without the leading dashes; an operand's is in capitals */
    size_t offset;
    pd_field_type type;
    bool required;
    bool takes_several;     /* a pd_text_list that also takes the arguments after its first, up to the next flag */
    const char *help;       /* lower case, no full stop */
    const char *value_name; /* for --help; by default N, X or TEXT */
    const char *preset;     /* the default, as a user would type it ("true" for a switch); without one, zero or NULL */
    const char *choices;    /* "auto|cpu|cuda": a text field gets the word, a uint32_t or enum field its position */
    const char *zero_words; /* "auto|-1": other ways to leave a uint32_t field at zero */
    double min, max;        /* inclusive bounds of a number; a max of 0 means none. Presets are not checked */
    const char *alias;      /* a second name; one of a single letter or two takes a single dash too */
    const char *variable;   /* for an operand, which otherwise has none */
    const char *yields_to;  /* "url|host": with any of these on the command line, the flag's variable is not read */
} pd_flag;

typedef struct {
    const char *title;
    const pd_flag *flags; /* ends with {0} */
    size_t offset;        /* of the struct that the flags describe, if it lies inside the command's options */
} pd_flag_group;

typedef struct {
    const char *name;
    const char *summary;         /* one line, no full stop */
    const char *details;         /* optional; printed as it is at the end of --help */
    const pd_flag *operands;     /* optional; ends with {0}. A last one that is a pd_text_list takes all the rest */
    const pd_flag_group *groups; /* ends with {0} */
    size_t options_size;
    int (*run)(const void *options); /* returns the exit code */
} pd_command;

enum { PD_EXIT_OK = 0, PD_EXIT_FAILURE = 1, PD_EXIT_USAGE = 2, PD_EXIT_INTERRUPTED = 130 };

static inline bool pd_flag_is_operand(const pd_flag *flag) { return flag->name[0] >= 'A' && flag->name[0] <= 'Z'; }

/* Parses the arguments after the command's name, then runs it or prints its help. Returns the exit code. */
int pd_command_main(const pd_command *command, int argc, char **argv);
/* For misuse that only the command can see, such as two flags that exclude each other. Returns PD_EXIT_USAGE. */
int pd_command_misuse(const pd_command *command, const char *format, ...) PD_PRINTF(2, 3);
/* Prints the error and returns PD_EXIT_FAILURE. */
int pd_command_failure(const pd_command *command, const pd_error *err);

/* Fills `options`, which must be zeroed. Call pd_flags_release afterwards, whatever the result. */
pd_status pd_flags_parse(const pd_command *command, int argc, char **argv, void *options, bool *wants_help,
                         pd_error *err);
void pd_flags_release(const pd_command *command, void *options);

#endif
