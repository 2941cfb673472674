/* Grammars by the text of what they were compiled from. A refusal is kept as well, so that repeating a
 * request does not repeat the work. */
#include "text/grammar/compiled.h"

#include "base/checksum.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ENTRIES = 1024 };

typedef struct {
    pd_link link;
    uint64_t hash;
    pd_buf key;
    pd_grammar *grammar; /* NULL for a refusal */
    pd_error refusal;
} entry;

struct pd_grammar_cache {
    const pd_tokenizer *tokenizer;
    uint32_t vocab_size;
    size_t max_bytes;

    pthread_mutex_t lock; /* over the rest. Compiling happens outside it */
    pd_vocabulary *vocabulary;
    pd_list entries; /* the least recently used first */
    size_t n_entries, size_bytes;
};

pd_grammar_cache *pd_grammar_cache_new(const pd_tokenizer *tokenizer, uint32_t vocab_size, size_t max_bytes) {
    pd_grammar_cache *cache = malloc(sizeof *cache);
    if (cache)
        *cache = (pd_grammar_cache){.tokenizer = tokenizer,
                                    .vocab_size = vocab_size,
                                    .max_bytes = max_bytes,
                                    .lock = PTHREAD_MUTEX_INITIALIZER};
    return cache;
}

static size_t size_of(const entry *e) {
    return sizeof *e + e->key.capacity + (e->grammar ? e->grammar->size_bytes : 0);
}

static void free_entry(entry *e) {
    pd_grammar_release(e->grammar);
    pd_buf_free(&e->key);
    free(e);
}

static void drop_oldest(pd_grammar_cache *cache) {
    entry *oldest = PD_OWNER(pd_list_pop(&cache->entries), entry, link);
    cache->n_entries--;
    cache->size_bytes -= size_of(oldest);
    free_entry(oldest);
}

void pd_grammar_cache_free(pd_grammar_cache *cache) {
    if (!cache) return;
    while (cache->entries.first) drop_oldest(cache);
    pd_vocabulary_release(cache->vocabulary);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

/* Keys */

static void add_text(pd_buf *key, pd_str text) {
    pd_buf_append(key, &(uint32_t){(uint32_t)text.size}, sizeof(uint32_t));
    pd_buf_append(key, text.data, text.size);
}

/* In the order of the members, which is the order of the output. */
static void add_json(pd_buf *key, const json_t *value) {
    pd_buf_putc(key, (char)(value ? 'a' + json_typeof(value) : '-'));
    if (json_is_string(value)) add_text(key, pd_json_text(value));
    if (json_is_integer(value)) pd_buf_append(key, &(json_int_t){json_integer_value(value)}, sizeof(json_int_t));
    if (json_is_real(value)) pd_buf_append(key, &(double){json_real_value(value)}, sizeof(double));
    for (size_t i = 0; i < json_array_size(value); i++) add_json(key, json_array_get(value, i));
    const char *name;
    json_t *member;
    json_object_foreach((json_t *)value, name, member) {
        add_json(key, member);
        add_text(key, pd_str_of(name));
    }
    pd_buf_putc(key, '.');
}

static void make_key(const pd_grammar_spec *spec, uint32_t scope, pd_buf *key) {
    const pd_content_spec *content = &spec->content;
    pd_buf_printf(key, "%u %d %s %d%d %d%d%d %d%d", scope, content->kind, content->field ? content->field : "",
                  content->is_compact, content->is_closed, spec->format.tools, spec->format.reasoning, spec->thinking,
                  spec->must_call, spec->single_call);
    add_json(key, content->value);
    add_json(key, spec->format.tools == PD_TOOLS_NONE ? NULL : spec->tools);
    if (spec->tool_name.size) add_text(key, spec->tool_name);
}

/* Under the lock */

static entry *find(pd_grammar_cache *cache, const entry *wanted) {
    for (pd_link *link = cache->entries.last; link; link = link->previous) {
        entry *e = PD_OWNER(link, entry, link);
        if (e->hash != wanted->hash || !pd_str_equal(pd_buf_str(&e->key), pd_buf_str(&wanted->key))) continue;
        pd_list_remove(&cache->entries, link);
        pd_list_append(&cache->entries, link);
        return e;
    }
    return NULL;
}

static pd_status lend(const entry *e, pd_grammar **out, pd_error *err) {
    if (!e->grammar) return pd_fail(err, e->refusal.status, "%s", e->refusal.message);
    atomic_fetch_add(&e->grammar->n_references, 1);
    *out = e->grammar;
    return PD_OK;
}

/* Takes over the entry. Another thread may have been quicker. */
static void keep(pd_grammar_cache *cache, entry *e) {
    if (e->refusal.status == PD_NO_MEMORY || find(cache, e)) {
        free_entry(e);
        return;
    }
    pd_list_append(&cache->entries, &e->link);
    cache->n_entries++;
    cache->size_bytes += size_of(e);
    while (cache->n_entries > MAX_ENTRIES || cache->size_bytes > cache->max_bytes / 4) drop_oldest(cache);
}

/* Leaves `*out` NULL if the grammar is to be compiled. */
static pd_status look_up(pd_grammar_cache *cache, const entry *wanted, pd_grammar **out, pd_error *err) {
    *out = NULL;
    if (!cache->vocabulary) cache->vocabulary = pd_vocabulary_new(cache->tokenizer, cache->vocab_size);
    if (!cache->vocabulary || wanted->key.failed) return pd_fail_no_memory(err);
    const entry *known = find(cache, wanted);
    if (known) return lend(known, out, err);
    if (atomic_load(&cache->vocabulary->grammar_bytes) <= cache->max_bytes) return PD_OK;
    return pd_fail(err, PD_BUSY,
                   "the schemas of other requests take all the memory set aside for them; try again later");
}

/* Outside the lock */

static pd_status ask(pd_grammar_cache *cache, const pd_grammar_spec *spec, uint32_t scope, entry *wanted,
                     pd_grammar **out, pd_error *err) {
    make_key(spec, scope, &wanted->key);
    wanted->hash = pd_checksum(pd_buf_str(&wanted->key).data, wanted->key.size);
    pthread_mutex_lock(&cache->lock);
    pd_status status = look_up(cache, wanted, out, err);
    pthread_mutex_unlock(&cache->lock);
    return status;
}

pd_status pd_grammar_find(pd_grammar_cache *cache, const pd_grammar_spec *spec, uint32_t scope, pd_grammar **out,
                          pd_error *err) {
    entry wanted = {0};
    pd_status status = ask(cache, spec, scope, &wanted, out, err);
    pd_buf_free(&wanted.key);
    return status;
}

pd_status pd_grammar_get(pd_grammar_cache *cache, const pd_grammar_spec *spec, uint32_t scope, pd_grammar **out,
                         pd_error *err) {
    entry *fresh = calloc(1, sizeof *fresh);
    if (!fresh) return pd_fail_no_memory(err);
    pd_status status = ask(cache, spec, scope, fresh, out, err);
    if (status != PD_OK || *out) {
        free_entry(fresh);
        return status;
    }

    (void)pd_grammar_compile(cache->vocabulary, spec, fresh->key.size, &fresh->grammar, &fresh->refusal);
    status = lend(fresh, out, err);
    pthread_mutex_lock(&cache->lock);
    keep(cache, fresh);
    pthread_mutex_unlock(&cache->lock);
    return status;
}
