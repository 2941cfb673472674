/* Uses each Attention call of the C client on the daemon at the URL, and aborts on a wrong result. Queries are zero, so
 * an output is the mean of the visible values, and the statistics are the log of their number. */
#include "base/status.h"
#include "client/paged_client.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { Q_HEADS = 6, KV_HEADS = 2, DIM = 64, TOKENS = 8, N_SESSIONS = 3 };

static pd_client *client;
static float zeros[TOKENS][Q_HEADS][DIM], counts[TOKENS][KV_HEADS][DIM];

static void expect(pd_client_code code, pd_client_code wanted, const char *cause) {
    if (code != wanted || !strstr(pd_client_error(client), cause)) fprintf(stderr, "%s\n", pd_client_error(client));
    PD_ASSERT(code == wanted && strstr(pd_client_error(client), cause));
}

static void succeed(pd_client_code code) { expect(code, PD_CLIENT_OK, ""); }
static bool is_near(float value, double wanted) { return fabs(value - wanted) < 0.02; }

typedef struct {
    float o[TOKENS][Q_HEADS][DIM], stats[TOKENS][Q_HEADS];
} results;

/* Token i has the value i. */
static pd_client_attend_request request_for(const pd_client_session *session, uint32_t n_tokens, results *out) {
    return (pd_client_attend_request){.struct_size = sizeof(pd_client_attend_request),
                                      .session = session,
                                      .layer = 1,
                                      .q = {PD_CLIENT_F32, {n_tokens, Q_HEADS, DIM}, zeros},
                                      .k = {PD_CLIENT_F32, {n_tokens, KV_HEADS, DIM}, counts},
                                      .v = {PD_CLIENT_F32, {n_tokens, KV_HEADS, DIM}, counts},
                                      .o = out->o,
                                      .stats = out->stats[0]};
}

static void use_sessions(void) {
    static results out[N_SESSIONS];
    pd_client_session plain, windowed, forked;
    succeed(pd_client_open(client, NULL, &plain));
    succeed(pd_client_open(client, &(pd_client_session_options){sizeof(pd_client_session_options), .left_bound = 2},
                           &windowed));
    pd_client_attend_request requests[N_SESSIONS] = {request_for(&plain, TOKENS, &out[0]),
                                                     request_for(&windowed, TOKENS, &out[1])};
    succeed(pd_client_attend(client, requests, 2, NULL));
    PD_ASSERT(is_near(out[0].o[7][5][63], 3.5) && is_near(out[0].stats[7][5], log(8)));
    PD_ASSERT(is_near(out[1].o[7][5][63], 6.5) && is_near(out[1].stats[7][5], log(2)));

    succeed(pd_client_fork(client, &plain, &forked));
    succeed(pd_client_truncate(client, &forked, 3));
    succeed(pd_client_close(client, &windowed));
    requests[0] = request_for(&forked, 1, &out[0]);
    requests[2] = request_for(&plain, 1, &out[2]);
    size_t n_answered = 0;
    expect(pd_client_attend(client, requests, N_SESSIONS, &n_answered), PD_CLIENT_NOT_FOUND, "no such session");
    PD_ASSERT(n_answered == 1 && is_near(out[0].o[0][0][0], 0.75));

    uint32_t length = 0;
    succeed(pd_client_length(client, &plain, 1, &length));
    PD_ASSERT(length == TOKENS);
    expect(pd_client_length(client, &plain, 3, &length), PD_CLIENT_INVALID_ARGUMENT, "no layer 3");
    requests[0].struct_size = 8;
    expect(pd_client_attend(client, requests, 1, NULL), PD_CLIENT_INVALID_ARGUMENT, "struct_size");
    succeed(pd_client_close(client, &plain));
    succeed(pd_client_close(client, &forked));
}

static void use_sdpa(void) {
    static float o[TOKENS][KV_HEADS][DIM], stats[TOKENS][KV_HEADS], d_v[TOKENS][KV_HEADS][DIM];
    pd_client_tensor values = {PD_CLIENT_F32, {TOKENS, KV_HEADS, DIM}, counts};
    pd_client_list offsets = {(const uint32_t[]){0, 6, TOKENS}, 3};
    pd_client_sdpa_request request = {.struct_size = sizeof request,
                                      .q = {PD_CLIENT_F32, {TOKENS, KV_HEADS, DIM}, zeros},
                                      .k = values,
                                      .v = values,
                                      .d_o = values,
                                      .causal = true,
                                      .q_offsets = offsets,
                                      .kv_offsets = offsets,
                                      .o = o,
                                      .stats = stats[0],
                                      .d_v = d_v};
    succeed(pd_client_sdpa(client, &request));
    PD_ASSERT(is_near(o[7][1][63], 6.5) && is_near(stats[5][1], log(6)) && is_near(d_v[6][1][63], 6 + 7 / 2.0));
    request.v.shape[0] = 7;
    expect(pd_client_sdpa(client, &request), PD_CLIENT_INVALID_ARGUMENT, "axis 0 of v");
}

int main(int argc, char **argv) {
    PD_ASSERT(argc == 2);
    for (int token = 0; token < TOKENS; token++)
        for (int i = 0; i < KV_HEADS * DIM; i++) counts[token][i / DIM][i % DIM] = (float)token;
    client = pd_client_new(argv[1], NULL);
    const pd_client_geometry *geometry;
    succeed(pd_client_get_geometry(client, &geometry));
    PD_ASSERT(geometry->q_heads == Q_HEADS && geometry->kv_heads == KV_HEADS && geometry->head_dim == DIM);
    use_sessions();
    use_sdpa();
    pd_client_free(client);
    return 0;
}
