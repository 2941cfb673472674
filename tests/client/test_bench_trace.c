#include "base/math.h"
#include "base/random.h"
#include "client/bench/trace.h"
#include "tests/support/check.h"

#include <string.h>

#define HEADER "TIMESTAMP,ContextTokens,GeneratedTokens\n"
#define ROWS(first, second) first ",1234,5\n" second ",7,8\n"
#define PLAIN HEADER ROWS("2023-11-30 23:59:59.5", "2023-12-01 00:00:01")
#define FIRST_OBJECT "{\"timestamp\": 1000, \"input_length\": 1234, \"output_length\": 5, \"hash_ids\": [0, 4]}"
#define SECOND_OBJECT "{\"timestamp\": 2500, \"input_length\": 7, \"output_length\": 8, \"hash_ids\": [0]}"

static const pd_trace_options automatic = {.block_tokens = 512};

/* Every spelling below is of these two requests. */
static void check_reads(pd_str text, pd_trace_options options) {
    check_context("%.*s", (int)text.size, text.data);
    pd_workload w = {0};
    CHECK_OK(pd_trace_parse(text, &options, &w, &check_error));
    CHECK_EQ(w.n_requests, 2);
    CHECK_NEAR(w.requests[0].at_seconds, 0, 0);
    CHECK_NEAR(w.requests[1].at_seconds, 1.5, 1e-5);
    CHECK(w.requests[0].input_len == 1234 && w.requests[0].output_len == 5);
    CHECK(w.requests[1].input_len == 7 && w.requests[1].output_len == 8);
    if (memchr(text.data, '{', text.size)) {
        CHECK(w.block_tokens == 512 && w.requests[0].n_blocks == 2 && w.requests[1].n_blocks == 1);
        CHECK(w.blocks[w.requests[0].first_block + 1] == 4 && w.blocks[w.requests[1].first_block] == 0);
    }
    pd_workload_free(&w);
}

TEST(reads_tables_as_people_save_them) {
    static const char *const texts[] = {
        PLAIN,
        "\xef\xbb\xbfTIMESTAMP,ContextTokens,GeneratedTokens\r\n0,1234,5\r\n\r\n,,\r\n1.5,7,8",
        "timestamp,contexttokens,generatedtokens\r0,1234,5\r1.5,7,8\r",
        "sep=;\nAzure, \"November\n\nTimestamp;Context Tokens;generated_tokens;\n0;1.234;5,0;\n1,5;7;8;\n",
        "note\tGeneratedTokens\tTIMESTAMP\tContextTokens\n\"a\n\"\"b\"\"\"\t5\t0\t1\xc2\xa0"
        "234\n\t8.0\t1.5\t7\n",
        "\"TIMESTAMP\", \"ContextTokens\", \"GeneratedTokens\"\n\"0\", \"1,234\", \"5\"\n# a remark\n1.5 , 7 , 8\n",
        "```csv\n" HEADER "1.5,7,8\n" HEADER "0,1.234e3,5\n```\n",
    };
    for (size_t i = 0; i < PD_COUNT(texts); i++) check_reads(pd_str_of(texts[i]), automatic);
}

TEST(reads_utf16_of_either_order) {
    for (int high = 0; high < 2; high++) {
        char wide[2 * sizeof PLAIN] = {0};
        wide[high] = '\xfe';
        wide[!high] = '\xff';
        for (size_t i = 0; i < strlen(PLAIN); i++) wide[2 * i + 2 + !high] = PLAIN[i];
        check_reads((pd_str){wide, sizeof wide}, automatic);
        check_reads((pd_str){wide + 2, sizeof wide - 2}, automatic);
    }
}

TEST(reads_every_spelling_of_a_time) {
    static const char *const texts[] = {
        HEADER ROWS("2023-11-30T23:59:59.5000000Z", "2023-12-01T01:00:01+01:00"),
        HEADER ROWS("2023/11/30 23:59:59.5 UTC", "2023/11/30 18:30:01 -0530"),
        HEADER ROWS("20231130T235959.5", "20231201T000001"),
        HEADER ROWS("11/30/2023 11:59:59.5 PM", "12/1/23 12:00:01 am"),
        HEADER ROWS("30/11/2023 23:59:59.5", "01/12/2023 00:00:01"),
        HEADER ROWS("\"01.02.2023 23:59:59,5\"", "02.02.2023 00:00:01"),
        HEADER ROWS("01/02/2023 11:59:58.5", "01/02/2023 12:00"),
        HEADER ROWS("30-Nov-2023 23:59:59.5", "\"Friday, December 1st, 2023 at 0:00:01\""),
        HEADER ROWS("23:59:59.5", "00:00:01"),
        HEADER ROWS("1701388799.5", "1701388801"),
        HEADER ROWS("1701388799500", "1701388801000"),
    };
    for (size_t i = 0; i < PD_COUNT(texts); i++) check_reads(pd_str_of(texts[i]), automatic);
    check_reads(pd_str_of(HEADER ROWS("45260", "45260.0000173611")), (pd_trace_options){.time_unit = PD_TIME_DAYS});
    check_reads(pd_str_of(HEADER ROWS("1/2/2023 23:59:59.5", "2/2/2023 0:00:01")),
                (pd_trace_options){.date_order = PD_DATE_DAY_FIRST});
}

TEST(reads_json_lines_as_people_save_them) {
    static const char *const texts[] = {
        FIRST_OBJECT "\n" SECOND_OBJECT "\n",
        "\xef\xbb\xbfMooncake trace\r\n\r\n" SECOND_OBJECT "\r\n// a remark\r\n" FIRST_OBJECT,
        "[\n  " FIRST_OBJECT ",\n  " SECOND_OBJECT "\n]\n",
        FIRST_OBJECT
        "\n{\n\"Timestamp\": \"2500\",\n\"InputLength\": 7.0, \"OUTPUT_LENGTH\": 8, \"hash_ids\": [\"0\"], \"x\": {}}",
    };
    for (size_t i = 0; i < PD_COUNT(texts); i++) check_reads(pd_str_of(texts[i]), automatic);
}

TEST(names_the_line_of_what_is_malformed_or_ambiguous) {
    static const char *const cases[][2] = {
        {"", "line 1: expected a header"},
        {"A title\nTIMESTAMP,ContextTokens\n0,1\n", "line 2: expected a header"},
        {"TIMESTAMP,ContextTokens,GeneratedTokens,input_length\n", "line 1: two columns"},
        {HEADER, "no rows"},
        {"A title\r\n" HEADER "\r\n0,1,2\r\n1,x,2\r\n", "line 5: the input length 'x' is not a number"},
        {HEADER "0,1\n", "line 2: the output length is missing"},
        {HEADER "0,1,234,5\n", "line 2: 4 values under a header of 3"},
        {HEADER "0,-1,2\n", "line 2: the input length '-1' is negative"},
        {HEADER "0,1.5,2\n", "line 2: the input length '1.5' is not a whole number"},
        {HEADER "0,2.000,2\n", "line 2: the input length '2.000' is ambiguous"},
        {HEADER "0,0x10,2\n", "line 2: the input length '0x10' is not a number"},
        {HEADER "0,1,99999999999\n", "line 2: the output length '99999999999' is too large"},
        {HEADER "0,1,2\n\"1,1,2\n2,1,2\n", "line 3: a quote is never closed"},
        {HEADER "########,1,2\n", "line 2: the timestamp '########'"},
        {HEADER "#REF!,1,2\n", "line 2: the timestamp '#REF!'"},
        {HEADER "nan,1,2\n", "line 2: the timestamp 'nan'"},
        {HEADER "15:46.7,1,2\n", "line 2: the timestamp '15:46.7'"},
        {HEADER "2023-11-16 25:00:00,1,2\n", "line 2: the timestamp"},
        {HEADER "2023-02-30 00:00:00,1,2\n", "line 2: there is no such date"},
        {HEADER ROWS("2023-02-03 00:00:00", "5"), "line 3: the timestamp is of another kind"},
        {HEADER ROWS("0", "1e300"), "line 3: the timestamp is centuries"},
        {HEADER ROWS("45260.1", "45260.2"), "--trace-time-unit"},
        {HEADER ROWS("1/2/2023 23:59:59", "2/2/2023 0:00:01"), "line 3: the date 2/2 may have"},
        {FIRST_OBJECT "\n\n{\"timestamp\": 1,\n" SECOND_OBJECT, "line 3: not valid JSON"},
        {"\"timestamp\": 1}\n" SECOND_OBJECT, "line 1: expected a JSON object"},
        {FIRST_OBJECT "\nthe end\n", "line 2: expected a JSON object"},
        {FIRST_OBJECT "\n{\"timestamp\": 1, \"input_length\": 1.234, \"output_length\": 1}",
         "line 2: the input length"},
        {FIRST_OBJECT "\n{\"hash_ids\": [1, 2.5]}", "line 2: item 2 of hash_ids"},
        {"PK\3\4", "a workbook"},
    };
    for (size_t i = 0; i < PD_COUNT(cases); i++) {
        check_context("%s", cases[i][0]);
        pd_workload w = {0};
        CHECK_EQ(pd_trace_parse(pd_str_of(cases[i][0]), &automatic, &w, &check_error), PD_INVALID);
        CHECK_CONTAINS(check_error.message, cases[i][1]);
    }
}

TEST(a_damaged_trace_is_refused_or_in_order) {
    static const char *const texts[] = {PLAIN, FIRST_OBJECT "\n" SECOND_OBJECT};
    static const char bytes[] = "0123456789,;.:-/ \"'\n\r{}[]#eTZ\xc2\xef\xff";
    for (uint64_t seed = 0; seed < 20000; seed++) {
        check_context("seed %llu", (unsigned long long)seed);
        pd_rng rng = {.seed = seed};
        char text[256];
        size_t size = strlen(texts[seed % 2]);
        memcpy(text, texts[seed % 2], size);
        for (uint32_t n = 1 + pd_rng_below(&rng, 3); n--;)
            text[pd_rng_below(&rng, (uint32_t)size)] = bytes[pd_rng_below(&rng, sizeof bytes)];
        pd_workload w = {0};
        pd_status status = pd_trace_parse((pd_str){text, size - pd_rng_below(&rng, 4)}, &automatic, &w, &check_error);
        CHECK(status == PD_OK || status == PD_INVALID);
        for (size_t i = 1; i < w.n_requests; i++) CHECK(w.requests[i].at_seconds >= w.requests[i - 1].at_seconds);
        pd_workload_free(&w);
    }
}
