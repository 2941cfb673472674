/* add_bos_token and add_eos_token are not read: transformers 5 ignores them too when there is a tokenizer.json, whose
 * post-processor decides. */
#include "text/tokenizer/config.h"

#include "base/math.h"
#include "text/tokenizer/parts.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    long id;
    const json_t *json;
} listed_token;

static int compare_ids(const void *a, const void *b) {
    long left = ((const listed_token *)a)->id, right = ((const listed_token *)b)->id;
    return (left > right) - (left < right);
}

/* New tokens are numbered in the order of their ids, which the file may have sorted as strings. */
static pd_status add_listed_tokens(pd_tokenizer *t, json_t *by_id, pd_error *err) {
    listed_token *list = calloc(json_object_size(by_id) + 1, sizeof *list);
    if (!list) return pd_fail_no_memory(err);
    size_t count = 0;
    for (void *at = json_object_iter(by_id); at; at = json_object_iter_next(by_id, at))
        list[count++] = (listed_token){strtol(json_object_iter_key(at), NULL, 10), json_object_iter_value(at)};
    qsort(list, count, sizeof *list, compare_ids);

    pd_status status = PD_OK;
    for (size_t i = 0; i < count && status == PD_OK; i++) {
        pd_added_token token;
        status = pd_added_token_read(list[i].json, &token, err);
        if (status == PD_OK) status = pd_added_put(&t->added, t->bpe, token, err);
    }
    free(list);
    if (status != PD_OK) pd_error_prefix(err, "added_tokens_decoder");
    return status;
}

/* A token that is already added keeps its flags, but becomes special if it has a role such as eos_token. */
static pd_status add_special_token(pd_tokenizer *t, const json_t *json, bool has_role, pd_error *err) {
    pd_added_token token;
    if (pd_added_token_read(json, &token, NULL) != PD_OK) return PD_OK; /* null, or a flag such as add_bos_token */
    pd_added_token *known = pd_added_find(&t->added, token.content);
    if (known) {
        known->special = known->special || has_role;
        return PD_OK;
    }
    token.special = true;
    token.normalized = pd_field_flag(json, "normalized", false);
    return pd_added_put(&t->added, t->bpe, token, err);
}

static pd_status add_tokens_with_roles(pd_tokenizer *t, json_t *roles, pd_error *err) {
    for (void *at = json_object_iter(roles); at; at = json_object_iter_next(roles, at)) {
        const char *ending = strrchr(json_object_iter_key(at), '_');
        if (ending && !strcmp(ending, "_token")) PD_TRY(add_special_token(t, json_object_iter_value(at), true, err));
    }
    return PD_OK;
}

static json_t *setting(const pd_tokenizer *t, const char *key) {
    json_t *value = json_object_get(t->special_tokens_map, key);
    return value ? value : json_object_get(t->config, key);
}

static int32_t id_of_role(const pd_tokenizer *t, const char *role) {
    pd_added_token token;
    return pd_added_token_read(setting(t, role), &token, NULL) == PD_OK ? pd_tokenizer_find(t, token.content) : -1;
}

pd_status pd_tokenizer_configure(pd_tokenizer *tokenizer, pd_error *err) {
    static const char *const standard_roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                 "pad_token", "cls_token", "mask_token"};
    PD_TRY(add_listed_tokens(tokenizer, json_object_get(tokenizer->config, "added_tokens_decoder"), err));
    for (size_t i = 0; i < PD_COUNT(standard_roles); i++)
        PD_TRY(add_special_token(tokenizer, setting(tokenizer, standard_roles[i]), true, err));
    PD_TRY(add_tokens_with_roles(tokenizer, tokenizer->config, err));

    json_t *extra = setting(tokenizer, "extra_special_tokens");
    PD_TRY(add_tokens_with_roles(tokenizer, extra, err));
    if (!extra) extra = setting(tokenizer, "additional_special_tokens");
    for (size_t i = 0; i < json_array_size(extra); i++)
        PD_TRY(add_special_token(tokenizer, json_array_get(extra, i), false, err));

    tokenizer->bos_id = id_of_role(tokenizer, "bos_token");
    tokenizer->eos_id = id_of_role(tokenizer, "eos_token");
    tokenizer->special_as_text = pd_field_flag(tokenizer->config, "split_special_tokens", false);
    return PD_OK;
}
