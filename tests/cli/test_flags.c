#include "cli/help.h"
#include "tests/support/check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef enum { COLOR_RED, COLOR_GREEN, COLOR_BLUE } color;

typedef struct {
    uint32_t port;
    const char *host;
} listening;

typedef struct {
    const char *model, *shade;
    pd_text_list keys;
    bool caching, eager;
    color paint;
    uint32_t ranks;
    uint64_t pool_tokens;
    double share;
    pd_optional_int seed;
    pd_optional_real temperature;
    listening listen;
} options;

static const pd_flag general_flags[] = {
    {"api-key", PD_FIELD(options, keys)},
    {"enable-caching", PD_FIELD(options, caching), .preset = "true", .help = "keep pages"},
    {"eager", PD_FIELD(options, eager)},
    {"color", PD_FIELD(options, paint), .choices = "red|green|blue", .preset = "green"},
    {"shade", PD_FIELD(options, shade), .choices = "light|dark"},
    {"tensor-parallel-size", PD_FIELD(options, ranks), .alias = "tp", .min = 1, .max = 1},
    {"pool-tokens", PD_FIELD(options, pool_tokens)},
    {"share", PD_FIELD(options, share), .max = 1},
    {"seed", PD_FIELD(options, seed), .min = -INFINITY},
    {"temperature", PD_FIELD(options, temperature)},
    {0},
};

static const pd_flag listening_flags[] = {
    {"port", PD_FIELD(listening, port), .preset = "8000", .help = "where to listen"},
    {"host", PD_FIELD(listening, host), .yields_to = "shade|port"},
    {0},
};

static const pd_command command = {
    .name = "try",
    .summary = "Try flags",
    .operands = (const pd_flag[]){{"MODEL", PD_FIELD(options, model), .required = true}, {0}},
    .groups = (const pd_flag_group[]){{"General", general_flags, 0},
                                      {"Listening", listening_flags, offsetof(options, listen)},
                                      {0}},
};

static options got;
static bool wants_help;

static pd_status parse(const char *line) {
    char *words = check_alloc(strlen(line) + 1, 1), *argv[32];
    memcpy(words, line, strlen(line) + 1);
    int argc = 0;
    for (char *word = strtok(words, " "); word; word = strtok(NULL, " ")) argv[argc++] = word;
    pd_flags_release(&command, &got);
    got = (options){0};
    return pd_flags_parse(&command, argc, argv, &got, &wants_help, &check_error);
}

TEST(presets_fill_what_is_left_out) {
    CHECK_OK(parse("m"));
    CHECK_STR(got.model, "m");
    CHECK_EQ(got.listen.port, 8000);
    CHECK_EQ(got.paint, COLOR_GREEN);
    CHECK(got.caching && !got.eager && !got.listen.host && !got.seed.given && !got.temperature.given);
}

TEST(every_spelling_is_read) {
    CHECK_OK(parse("--port=1 --port 2 m --no_enable_caching --eager --api_key a --api-key=b=c --color blue -tp 1 "
                   "--shade dark --seed -5 --temperature 0 --share .5 --host="));
    CHECK_EQ(got.listen.port, 2);
    CHECK(!got.caching && got.eager);
    CHECK_EQ(got.keys.count, 2);
    CHECK_STR(got.keys.items[1], "b=c");
    CHECK_EQ(got.paint, COLOR_BLUE);
    CHECK_STR(got.shade, "dark");
    CHECK_EQ(got.ranks, 1);
    CHECK(got.seed.given && got.seed.value == -5 && got.temperature.given);
    CHECK_NEAR(got.share, 0.5, 0);
    CHECK_STR(got.listen.host, "");
    CHECK_OK(parse("--enable-caching=False -- --eager"));
    CHECK_STR(got.model, "--eager");
    CHECK(!got.caching && !got.eager);
}

TEST(suffixes_multiply) {
    CHECK_OK(parse("m --pool-tokens 8G --port 32k"));
    CHECK_EQ(got.pool_tokens, 8LL << 30);
    CHECK_EQ(got.listen.port, 32000);
    CHECK_OK(parse("m --pool-tokens 1.5G --port 25.6k"));
    CHECK_EQ(got.pool_tokens, 3LL << 29);
    CHECK_EQ(got.listen.port, 25600);
}

TEST(a_variable_lies_between_the_preset_and_the_flag) {
    setenv("PAGED_PORT", "7", 1);
    CHECK_OK(parse("m"));
    CHECK_EQ(got.listen.port, 7);
    setenv("PAGED_PORT", "x", 1);
    CHECK_OK(parse("m --port 9"));
    CHECK_EQ(got.listen.port, 9);
    CHECK_EQ(parse("m"), PD_INVALID);
    CHECK_STR(check_error.message, "PAGED_PORT must be a whole number, not 'x'");
    unsetenv("PAGED_PORT");
}

TEST(the_port_of_a_kubernetes_service_is_not_ours) {
    setenv("PAGED_PORT", "tcp://10.96.0.7:80", 1);
    setenv("PAGED_HOST", "tcp://kept", 1);
    CHECK_OK(parse("m"));
    CHECK_EQ(got.listen.port, 8000);
    CHECK_STR(got.listen.host, "tcp://kept");
    unsetenv("PAGED_PORT");
    unsetenv("PAGED_HOST");
}

TEST(a_variable_yields_to_a_rival_flag) {
    setenv("PAGED_HOST", "h", 1);
    setenv("PAGED_ENABLE_CACHING", "false", 1);
    setenv("PAGED_EAGER", "", 1);
    CHECK_OK(parse("m --port 1"));
    CHECK(!got.listen.host && !got.caching && !got.eager);
    CHECK_OK(parse("m --enable-caching"));
    CHECK_STR(got.listen.host, "h");
    CHECK(got.caching);
    unsetenv("PAGED_HOST");
    unsetenv("PAGED_ENABLE_CACHING");
    unsetenv("PAGED_EAGER");
}

TEST(only_a_json_list_of_strings_is_several_values) {
    setenv("PAGED_API_KEY", "[\"a b\", \"c,d\"]", 1);
    CHECK_OK(parse("m"));
    CHECK_EQ(got.keys.count, 2);
    CHECK_STR(got.keys.items[0], "a b");
    CHECK_STR(got.keys.items[1], "c,d");
    CHECK_OK(parse("m --api-key e"));
    CHECK_EQ(got.keys.count, 1);
    static const char *const single[] = {"a b,c", "[INST]", "[]", "[\"a\", 1]"};
    for (size_t i = 0; i < sizeof single / sizeof single[0]; i++) {
        setenv("PAGED_API_KEY", single[i], 1);
        CHECK_OK(parse("m"));
        CHECK_EQ(got.keys.count, 1);
        CHECK_STR(got.keys.items[0], single[i]);
    }
    unsetenv("PAGED_API_KEY");
}

TEST(misuse_is_named) {
    static const char *const cases[][2] = {
        {"", "MODEL is missing"},
        {"m n", "unexpected argument 'n'"},
        {"m --port", "--port needs a value"},
        {"m --host --eager", "--host needs a value"},
        {"m --port=", "--port must be a whole number, not ''"},
        {"m --port 1.5", "--port must be a whole number, not '1.5'"},
        {"m --port 1.1K", "--port must be a whole number, not '1.1K'"},
        {"m --seed -0.5k", "--seed must be a whole number, not '-0.5k'"},
        {"m --port -1", "--port must be at least 0, not '-1'"},
        {"m --port 4G", "--port must be at most 4294967295, not '4G'"},
        {"m --seed 9223372036854775808", "--seed must fit in 64 bits, not '9223372036854775808'"},
        {"m --seed 9223372036854775807k", "--seed must fit in 64 bits, not '9223372036854775807k'"},
        {"m --share nan", "--share must be a finite number, not 'nan'"},
        {"m --share 1.01", "--share must be from 0 to 1, not '1.01'"},
        {"m -tp 2", "--tensor-parallel-size can only be 1, not '2'"},
        {"m --color gre", "--color must be one of red|green|blue, not 'gre'"},
        {"m --eager=maybe", "--eager must be true or false, not 'maybe'"},
        {"m --no-eager=1", "--no-eager takes no value"},
        {"m --no-port", "unknown flag --no-port"},
        {"m --prot 1", "unknown flag --prot; did you mean --port?"},
        {"m -port 1", "unknown flag -port; did you mean --port?"},
        {"m --temp 1", "unknown flag --temp; did you mean --temperature?"},
        {"m --no-enable-cachin", "unknown flag --no-enable-cachin; did you mean --no-enable-caching?"},
        {"m --apikey=secret", "unknown flag --apikey; did you mean --api-key?"},
        {"m --zebra", "unknown flag --zebra"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof cases[0]; i++) {
        check_context("%s", cases[i][0]);
        CHECK_EQ(parse(cases[i][0]), PD_INVALID);
        CHECK_STR(check_error.message, cases[i][1]);
    }
}

TEST(help_needs_no_operand_and_lists_the_groups) {
    CHECK_OK(parse("--eager -h"));
    CHECK(wants_help);
    enum { CAPACITY = 4096 };
    char *text = check_alloc(CAPACITY, 1);
    FILE *out = fmemopen(text, CAPACITY, "w");
    pd_flags_print_help(&command, out);
    fclose(out);
    CHECK_CONTAINS(text, "Usage: paged try [flags] MODEL\n");
    CHECK_CONTAINS(text, "  --[no-]enable-caching           keep pages (default: on)\n");
    CHECK_CONTAINS(text, "Listening:\n  --port N                        where to listen (default: 8000)\n");
}
