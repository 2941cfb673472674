/* Whatever fails while `paged serve` starts, it names the cause or serves the right replies. The model is a real one,
 * on the CPU, or on a GPU in the copy of this program that cuda/CMakeLists.txt builds. */
#include "base/file.h"
#include "base/log.h"
#include "base/math.h"
#include "base/random.h"
#include "cli/commands.h"
#include "cli/serve_load.h"
#include "tests/faults/inject.h"
#include "tests/faults/requests.h"
#include "tests/server/counting_model.h"
#include "tests/server/local_server.h"
#include "tests/support/check.h"
#include "tests/support/scratch.h"

#include <limits.h>
#include <stdio.h>

enum { WIDTH = 32 }; /* as in config.json */

static const char *path_in(const char *folder, const char *name) {
    char *path = check_alloc(PATH_MAX, 1);
    snprintf(path, PATH_MAX, "%s/%s", folder, name);
    return path;
}

static void save(const char *folder, const char *name, pd_buf *content) {
    CHECK_OK(pd_file_replace(path_in(folder, name), content->data, content->size, &check_error));
    pd_buf_free(content);
}

static void save_weights(const char *folder) {
    static const struct {
        const char *name;
        size_t n_rows;
    } tensors[] = {{"embed_tokens", COUNTING_VOCAB_SIZE}, {"norm", 1},
                   {"layers.0.input_layernorm", 1},       {"layers.0.post_attention_layernorm", 1},
                   {"layers.0.self_attn.q_proj", WIDTH},  {"layers.0.self_attn.k_proj", WIDTH},
                   {"layers.0.self_attn.v_proj", WIDTH},  {"layers.0.self_attn.o_proj", WIDTH},
                   {"layers.0.mlp.gate_proj", WIDTH},     {"layers.0.mlp.up_proj", WIDTH},
                   {"layers.0.mlp.down_proj", WIDTH}};
    pd_buf file = {0};
    size_t end = 0;
    pd_buf_extend(&file, sizeof(uint64_t));
    for (size_t i = 0; i < PD_COUNT(tensors); i++) {
        size_t begin = end;
        end += tensors[i].n_rows * WIDTH * sizeof(float);
        pd_buf_printf(&file, "%c\"model.%s.weight\":{\"dtype\":\"F32\",\"shape\":[%zu,%d],\"data_offsets\":[%zu,%zu]}",
                      i ? ',' : '{', tensors[i].name, tensors[i].n_rows, WIDTH, begin, end);
    }
    pd_buf_putc(&file, '}');
    memcpy(file.data, &(uint64_t){file.size - sizeof(uint64_t)}, sizeof(uint64_t));
    pd_rng rng = {.seed = 1};
    for (size_t i = 0; i < end / sizeof(float); i++)
        pd_buf_append(&file, &(float){(float)pd_rng_below(&rng, 200) / 200 - 0.5F}, sizeof(float));
    save(folder, "model.safetensors", &file);
}

static const char *make_checkpoint(void) {
    static const char *const names[] = {"config.json", "tokenizer.json", "tokenizer_config.json",
                                        "chat_template.jinja"};
    const char *folder = check_scratch_dir();
    for (size_t i = 0; i < PD_COUNT(names); i++) {
        pd_buf content = {0};
        CHECK_OK(pd_file_read(path_in(COUNTING_MODEL_FOLDER, names[i]), SIZE_MAX, &content, &check_error));
        save(folder, names[i], &content);
    }
    save_weights(folder);
    return folder;
}

static pd_serve_options parse_options(const char *device) {
    const char *folder = make_checkpoint();
    const char *arguments[] = {folder,          "--uds",       path_in(folder, "socket"), "--device",
                               device,          "--threads=2", "--kv-cache-tokens=1024",  "--max-num-seqs=4",
                               "--kv-disk-dir", folder,        "--kv-disk-gib=0.001"};
    pd_serve_options options = {0};
    bool wants_help;
    CHECK_OK(pd_flags_parse(&pd_serve_command, PD_COUNT(arguments), (char **)arguments, &options, &wants_help,
                            &check_error));
    return options;
}

/* Returns whether the first request, which uses all that was loaded, succeeded. */
static bool serve_once(const pd_serve_options *options, pd_buf *gist) {
    static pd_served_model served;
    static local_server local;
    served = (pd_served_model){.options = options};
    local = (local_server){.config = pd_serve_server_config(options), .load = pd_served_model_load, .context = &served};
    pd_status status = local_server_start(&local);
    bool succeeded = false;
    if (status == PD_OK) {
        succeeded = local_server_await_ready(&local) && fault_request_send(options->uds, &fault_requests[0], gist);
        status = local_server_stop(&local);
    }
    pd_served_model_free(&served);
    const char *message = local.error.message;
    if (status != PD_OK && !strstr(message, "memory") && !strstr(message, "thread") && !strstr(message, "GPU"))
        FAIL("%s", message);
    return succeeded;
}

static void sweep_start_up(fault_kind kind, uint32_t stride) {
    pd_log_set_level(PD_LOG_ERROR + 1);
    pd_serve_options options = parse_options(kind == FAULT_GPU ? "cuda" : "cpu");
    pd_buf want = {0};
    CHECK(serve_once(&options, &want));
    for (fault_sweep sweep = {kind, "start-up", .stride = stride}; fault_next(&sweep);) {
        pd_buf got = {0};
        if (serve_once(&options, &got))
            CHECK_STR(got.data, want.data);
        else
            CHECK(fault_fired());
        pd_buf_free(&got);
    }
    pd_buf_free(&want);
    pd_flags_release(&pd_serve_command, &options);
}

#ifdef WITH_FAILING_GPU
TEST(any_one_call_of_the_gpu_may_fail) {
    pd_device *device;
    if (pd_device_open(&(pd_device_config){.kind = PD_DEVICE_CUDA, .dtype = PD_BF16}, &device, &check_error) != PD_OK)
        check_skip(check_error.message);
    pd_device_close(device);
    sweep_start_up(FAULT_GPU, 5);
}
#else
TEST(any_one_allocation_may_fail) { sweep_start_up(FAULT_MEMORY, 23); }
TEST(memory_may_run_out_at_any_point) { sweep_start_up(FAULT_FAMINE, 61); }

TEST(memory_may_run_out_before_the_server_listens) {
    static const char *const keys[] = {"one", "two"};
    pd_log_set_level(PD_LOG_ERROR + 1);
    pd_server_config config = pd_server_default_config();
    config.port = 0;
    config.api_keys = keys;
    config.n_api_keys = PD_COUNT(keys);
    const char *const sockets[] = {NULL, path_in(check_scratch_dir(), "socket")};
    for (size_t i = 0; i < PD_COUNT(sockets); i++) {
        config.uds_path = sockets[i];
        pd_server *server; /* the first leaves libuv's pipe for signals open */
        CHECK_OK(pd_server_new(&config, &server, &check_error));
        pd_server_free(server);
        for (fault_sweep sweep = {FAULT_MEMORY, "listening", .stride = 1}; fault_next(&sweep);) {
            server = NULL;
            fault_expose(true);
            const pd_status status = pd_server_new(&config, &server, &check_error);
            fault_expose(false);
            pd_server_free(server);
            if (status != PD_OK) CHECK_CONTAINS(check_error.message, "memory");
        }
    }
}
#endif
