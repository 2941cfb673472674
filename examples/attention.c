/* Causal attention with grouped heads, and its gradients, on the CPU.
 *
 *     cc attention.c $(pkg-config --cflags --libs paged-attention) && ./a.out
 */
#include <paged_attention.h>
#include <stdio.h>
#include <stdlib.h>

enum { Q_HEADS = 4, KV_HEADS = 2, TOKENS = 6, DIM = 8 };

static float q[Q_HEADS][TOKENS][DIM], k[KV_HEADS][TOKENS][DIM], v[KV_HEADS][TOKENS][DIM], o[Q_HEADS][TOKENS][DIM];
static float d_q[Q_HEADS][TOKENS][DIM], d_k[KV_HEADS][TOKENS][DIM], d_v[KV_HEADS][TOKENS][DIM];
static float d_o[Q_HEADS][TOKENS][DIM], stats[Q_HEADS][TOKENS];

static void check(pd_sdpa_status status) {
    if (status == PD_SDPA_OK) return;
    fprintf(stderr, "%s\n", pd_sdpa_last_error());
    exit(1);
}

int main(void) {
    /* All scores are equal, so a query gets the mean of the values up to its own. */
    for (int token = 0; token < TOKENS; token++) v[0][token][0] = (float)token;
    d_o[0][3][0] = 1;

    pd_sdpa_desc desc = {.type = PD_SDPA_F32,
                         .batch = 1,
                         .q_heads = Q_HEADS,
                         .kv_heads = KV_HEADS,
                         .q_len = TOKENS,
                         .qk_dim = DIM,
                         .causal = true,
                         .stats = true};
    const pd_sdpa_args args = {
        .q = q, .k = k, .v = v, .o = o, .stats = stats[0], .d_o = d_o, .d_q = d_q, .d_k = d_k, .d_v = d_v};

    pd_sdpa_context *context;
    check(pd_sdpa_context_new(NULL, &context));
    check(pd_sdpa_run(context, &desc, &args, NULL));
    desc.pass = PD_SDPA_BACKWARD;
    check(pd_sdpa_run(context, &desc, &args, NULL));
    pd_sdpa_context_free(context);

    for (int token = 0; token < TOKENS; token++)
        printf("token %d: O %.2f, dV %.2f\n", token, o[0][token][0], d_v[0][token][0]);
    return 0;
}
