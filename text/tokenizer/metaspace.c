#include "text/tokenizer/metaspace.h"

pd_status pd_metaspace_load(const json_t *stage, pd_metaspace *out, pd_error *err) {
    pd_str scheme = pd_field_string(json_object_get(stage, "prepend_scheme"));
    if (!pd_field_flag(stage, "add_prefix_space", true) || pd_str_is(scheme, "never"))
        out->prepend = PD_PREPEND_NEVER;
    else if (!scheme.data || pd_str_is(scheme, "always"))
        out->prepend = PD_PREPEND_ALWAYS;
    else if (pd_str_is(scheme, "first"))
        out->prepend = PD_PREPEND_FIRST;
    else
        return pd_fail(err, PD_UNSUPPORTED, "the prepend_scheme \"%s\" is not supported", scheme.data);
    return pd_field_char(stage, "replacement", &out->mark, err);
}
