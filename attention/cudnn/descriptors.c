#include "attention/cudnn/descriptors.h"

#include <string.h>

static bool well(const pd_desc_set *set) { return set->failure.status == PD_OK; }

/* cuDNN's text is a stack of lines "STATUS; Reason: cause at: condition". The first cause is the one to tell. */
static const char *first_cause(char *text) {
    static const char label[] = "Reason: ";
    char *cause = strstr(text, label);
    cause = cause ? cause + strlen(label) : text;
    cause[strcspn(cause, "\n")] = '\0';
    char *condition = strstr(cause, " at: ");
    if (condition) *condition = '\0';
    return cause;
}

bool pd_desc_check(pd_desc_set *set, cudnnStatus_t result) {
    if (result == CUDNN_STATUS_SUCCESS || !well(set)) return well(set);
    char text[1024] = "";
    cudnnGetLastErrorString(text, sizeof text);
    const char *detail = first_cause(text);
    bool no_memory = result == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED ||
                     result == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED;
    pd_status status = no_memory                                                        ? PD_NO_MEMORY
                       : CUDNN_STATUS_CATEGORY(result) == CUDNN_STATUS_EXECUTION_FAILED ? PD_DEVICE
                                                                                        : PD_UNSUPPORTED;
    pd_error_set(&set->failure, status, "%s%s%s", cudnnGetErrorString(result), *detail ? ": " : "", detail);
    return false;
}

pd_desc pd_desc_new(pd_desc_set *set, cudnnBackendDescriptorType_t kind) {
    pd_desc desc = NULL;
    if (!well(set) || !pd_desc_check(set, cudnnBackendCreateDescriptor(kind, &desc))) return NULL;
    pd_buf_append(&set->made, &desc, sizeof desc);
    if (!set->made.failed) return desc;
    cudnnBackendDestroyDescriptor(desc);
    pd_desc_check(set, CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED);
    return NULL;
}

void pd_desc_put(pd_desc_set *set, pd_desc desc, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                 int64_t count, const void *values) {
    if (well(set)) pd_desc_check(set, cudnnBackendSetAttribute(desc, name, type, count, values));
}

int64_t pd_desc_get(pd_desc_set *set, pd_desc desc, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                    int64_t capacity, void *values) {
    int64_t count = 0;
    if (well(set)) pd_desc_check(set, cudnnBackendGetAttribute(desc, name, type, capacity, &count, values));
    return count;
}

void pd_desc_link(pd_desc_set *set, pd_desc desc, cudnnBackendAttributeName_t name, pd_desc other) {
    if (other) pd_desc_put(set, desc, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &other);
}

pd_desc pd_desc_finish(pd_desc_set *set, pd_desc desc) {
    return well(set) && pd_desc_check(set, cudnnBackendFinalize(desc)) ? desc : NULL;
}

pd_status pd_desc_status(const pd_desc_set *set, pd_error *err) {
    if (err && !well(set)) *err = set->failure;
    return set->failure.status;
}

void pd_desc_set_free(pd_desc_set *set) {
    const pd_desc *made = (const pd_desc *)set->made.data;
    for (size_t i = set->made.size / sizeof *made; i--;) cudnnBackendDestroyDescriptor(made[i]);
    pd_buf_free(&set->made);
}
