/* main URL [cuda]: prints the daemon's model, and the attention of a query to two equal keys: their values' mean. */
#include <paged_attention.h>
#include <paged_client.h>
#include <stdio.h>

static int print_model(const char *url) {
    pd_client *client = pd_client_new(url, NULL);
    if (!client) return 1;
    const pd_client_model *model = NULL;
    pd_client_code code = pd_client_info(client, &model);
    puts(code == PD_CLIENT_OK ? model->model : pd_client_error(client));
    pd_client_free(client);
    return code != PD_CLIENT_OK;
}

static pd_sdpa_status print_attention(pd_sdpa_context *context) {
    float q[8] = {1}, k[2][8] = {{1}, {1}}, v[2][8] = {{2}, {4}}, o[8];
    pd_sdpa_desc desc = {.type = PD_SDPA_F32, .batch = 1, .q_heads = 1, .q_len = 1, .kv_len = 2, .qk_dim = 8};
    pd_sdpa_status status = pd_sdpa_run(context, &desc, &(pd_sdpa_args){.q = q, .k = k, .v = v, .o = o}, NULL);
    if (status == PD_SDPA_OK) printf("%.3f\n", o[0]);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 2 || print_model(argv[1])) return 1;
    pd_sdpa_context *context = NULL;
    pd_sdpa_status status =
        pd_sdpa_context_new(&(pd_sdpa_config){.device = argc > 2 ? PD_SDPA_CUDA : PD_SDPA_CPU}, &context);
    if (status == PD_SDPA_OK && argc > 2) puts(pd_sdpa_context_identity(context));
    if (status == PD_SDPA_OK && argc == 2) status = print_attention(context);
    if (status != PD_SDPA_OK) puts(pd_sdpa_last_error());
    pd_sdpa_context_free(context);
    return status != PD_SDPA_OK;
}
