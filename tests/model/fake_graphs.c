#include "tests/model/fake_graphs.h"

#include "attention/backend.h"
#include "tests/support/check.h"

enum { MAX_NODES = 128 };

typedef struct {
    enum { EMBED, LINEAR, ADD_NORM, STORE_KV, ATTEND } kind;
    union {
        pd_embed_op embed;
        pd_linear_op linear;
        pd_add_norm_op add_norm;
        pd_store_kv_op store_kv;
        struct {
            pd_attn *attn;
            uint32_t group;
            pd_kv_layer layer;
            const void *q;
            void *out;
        } attend;
    };
} node;

struct pd_graph {
    node nodes[MAX_NODES];
    uint32_t n_nodes;
};

static const pd_device_ops *real_ops;
static const pd_attn_ops *real_attn_ops;
static pd_graph *recording;
static uint32_t n_replays;

static void run(pd_device *device, const node *op) {
    switch (op->kind) {
    case EMBED: real_ops->embed(device, &op->embed); break;
    case LINEAR: real_ops->linear(device, &op->linear); break;
    case ADD_NORM: real_ops->add_norm(device, &op->add_norm); break;
    case STORE_KV: real_ops->store_kv(device, &op->store_kv); break;
    case ATTEND:
        real_attn_ops->run(op->attend.attn, op->attend.group, &op->attend.layer, op->attend.q, op->attend.out);
        break;
    }
}

static void submit(pd_device *device, node op) {
    if (recording) {
        CHECK(recording->n_nodes < MAX_NODES);
        recording->nodes[recording->n_nodes++] = op;
    } else {
        run(device, &op);
    }
}

static void embed(pd_device *device, const pd_embed_op *op) { submit(device, (node){EMBED, .embed = *op}); }
static void linear(pd_device *device, const pd_linear_op *op) { submit(device, (node){LINEAR, .linear = *op}); }
static void add_norm(pd_device *device, const pd_add_norm_op *op) { submit(device, (node){ADD_NORM, .add_norm = *op}); }
static void store_kv(pd_device *device, const pd_store_kv_op *op) { submit(device, (node){STORE_KV, .store_kv = *op}); }

static void attend(pd_attn *attn, uint32_t group, const pd_kv_layer *layer, const void *q, void *out) {
    submit(NULL, (node){ATTEND, .attend = {attn, group, *layer, q, out}});
}

/* The rows to gather lie at no fixed address. */
static void gather(pd_device *device, const pd_gather_op *op) {
    CHECK(!recording);
    real_ops->gather(device, op);
}

static void begin_graph(pd_device *device) {
    (void)device;
    recording = check_alloc(1, sizeof *recording);
}

static pd_status end_graph(pd_device *device, pd_graph **out, pd_error *err) {
    (void)device, (void)err;
    *out = recording;
    recording = NULL;
    return PD_OK;
}

static void replay(pd_device *device, pd_graph *graph) {
    for (uint32_t i = 0; i < graph->n_nodes; i++) run(device, &graph->nodes[i]);
    n_replays++;
}

void fake_graphs_install(pd_device *device, pd_attn *attn) {
    static pd_device_ops ops;
    static pd_attn_ops attn_ops;
    real_ops = device->ops;
    ops = *real_ops;
    ops.embed = embed;
    ops.linear = linear;
    ops.add_norm = add_norm;
    ops.gather = gather;
    ops.store_kv = store_kv;
    ops.begin_graph = begin_graph;
    ops.end_graph = end_graph;
    ops.replay = replay;
    device->ops = &ops;
    real_attn_ops = attn->ops;
    attn_ops = *real_attn_ops;
    attn_ops.run = attend;
    attn->ops = &attn_ops;
    n_replays = 0;
}

uint32_t fake_graphs_n_replays(void) { return n_replays; }
