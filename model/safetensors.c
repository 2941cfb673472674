/* The format: a little-endian 64-bit size, a JSON header of that size, then the tensors' bytes. The header maps each
 * name to {"dtype", "shape", "data_offsets": [begin, end]}, with offsets counted from its own end. */
#include "model/safetensors.h"

#include "base/file_checksums.h"
#include "base/json_reader.h"
#include "base/math.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SIZE_BYTES = 8, MAX_HEADER_BYTES = 100000000 };

struct pd_safetensors {
    char *path;
    int fd;
    struct stat stat;
    char *bytes;
    uint64_t size, data_offset;
    json_t *header;
};

typedef struct {
    uint64_t begin, end;
    const char *name;
} extent;

static pd_status map_file(pd_safetensors *file, pd_error *err) {
    file->fd = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO must not hang us */
    if (file->fd < 0 && errno == ENOENT) return pd_fail(err, PD_NOT_FOUND, "%s", strerror(ENOENT));
    if (file->fd < 0 || fstat(file->fd, &file->stat) != 0) return pd_fail(err, PD_IO, "%s", strerror(errno));
    if (!S_ISREG(file->stat.st_mode)) return pd_fail(err, PD_INVALID, "not a regular file");
    file->size = (uint64_t)file->stat.st_size;
    if (file->size < SIZE_BYTES) return pd_fail(err, PD_INVALID, "truncated: it has %" PRIu64 " bytes", file->size);
    void *bytes = mmap(NULL, file->size, PROT_READ, MAP_PRIVATE, file->fd, 0);
    if (bytes == MAP_FAILED) return pd_fail(err, PD_IO, "cannot map it: %s", strerror(errno));
    file->bytes = bytes;
    return PD_OK;
}

static pd_status parse_header(pd_safetensors *file, pd_error *err) {
    if (memcmp(file->bytes, "version ", SIZE_BYTES) == 0)
        return pd_fail(err, PD_INVALID, "a Git LFS pointer, not the weights: run git lfs pull");
    uint64_t size;
    memcpy(&size, file->bytes, SIZE_BYTES);
    size = le64toh(size);
    if (size > MAX_HEADER_BYTES || size > file->size - SIZE_BYTES)
        return pd_fail(err, PD_INVALID,
                       "truncated or not safetensors: it claims a header of %" PRIu64 " bytes, and has %" PRIu64, size,
                       file->size);
    file->data_offset = SIZE_BYTES + size;
    json_error_t cause;
    pd_str text = {file->bytes + SIZE_BYTES, size};
    if (pd_json_read(text, JSON_REJECT_DUPLICATES, &file->header, &cause) == PD_NO_MEMORY)
        return pd_fail_no_memory(err);
    if (!file->header) return pd_fail(err, PD_INVALID, "invalid JSON in the header: %s", cause.text);
    if (!json_is_object(file->header)) return pd_fail(err, PD_INVALID, "the header is not a JSON object");
    json_object_del(file->header, "__metadata__");
    return PD_OK;
}

static bool read_extent(const char *name, json_t *entry, extent *out) {
    json_int_t begin, end;
    json_t *offsets = json_object_get(entry, "data_offsets");
    if (json_unpack(offsets, "[II!]", &begin, &end) != 0 || begin < 0 || end < begin) return false;
    *out = (extent){(uint64_t)begin, (uint64_t)end, name};
    return true;
}

static int compare_extents(const void *left, const void *right) {
    const extent *a = left, *b = right;
    if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static pd_status check_tiling(const pd_safetensors *file, extent *extents, pd_error *err) {
    size_t count = 0;
    const char *name;
    json_t *entry;
    json_object_foreach(file->header, name, entry) {
        if (!read_extent(name, entry, &extents[count++]))
            return pd_fail(err, PD_INVALID, "the tensor %.200s has invalid data_offsets", name);
    }
    qsort(extents, count, sizeof *extents, compare_extents);
    uint64_t covered = 0, data_size = file->size - file->data_offset;
    for (size_t i = 0; i < count; covered = extents[i++].end) {
        if (extents[i].end > data_size)
            return pd_fail(err, PD_INVALID, "truncated: the tensor %.200s ends %" PRIu64 " bytes past the file's end",
                           extents[i].name, extents[i].end - data_size);
        if (extents[i].begin != covered)
            return pd_fail(err, PD_INVALID, "the data_offsets of the tensor %.200s %s", extents[i].name,
                           extents[i].begin < covered ? "overlap another's" : "leave a gap");
    }
    if (covered != data_size)
        return pd_fail(err, PD_INVALID, "%" PRIu64 " bytes follow the last tensor", data_size - covered);
    return PD_OK;
}

static pd_status read_file(pd_safetensors *file, pd_error *err) {
    PD_TRY(map_file(file, err));
    PD_TRY(parse_header(file, err));
    extent *extents = calloc(json_object_size(file->header) + 1, sizeof *extents);
    pd_status status = extents ? check_tiling(file, extents, err) : pd_fail_no_memory(err);
    free(extents);
    return status;
}

pd_status pd_safetensors_open(const char *path, pd_safetensors **out, pd_error *err) {
    pd_safetensors *file = calloc(1, sizeof *file);
    if (!file) return pd_fail_no_memory(err);
    file->fd = -1;
    file->path = strdup(path);
    pd_status status = file->path ? read_file(file, err) : pd_fail_no_memory(err);
    if (status != PD_OK) {
        pd_error_prefix(err, "%s", path);
        pd_safetensors_close(file);
        return status;
    }
    *out = file;
    return PD_OK;
}

void pd_safetensors_close(pd_safetensors *file) {
    if (!file) return;
    json_decref(file->header);
    if (file->bytes) munmap(file->bytes, file->size);
    if (file->fd >= 0) close(file->fd);
    free(file->path);
    free(file);
}

bool pd_safetensors_has(const pd_safetensors *file, const char *name) {
    return json_object_get(file->header, name) != NULL;
}

static pd_status read_type(const json_t *entry, pd_dtype *out, pd_error *err) {
    static const char *const names[] = {
        [PD_F32] = "F32", [PD_F16] = "F16", [PD_BF16] = "BF16", [PD_FP8_E4M3] = "F8_E4M3"};
    const char *name = json_string_value(json_object_get(entry, "dtype"));
    if (!name) return pd_fail(err, PD_INVALID, "it has no dtype");
    for (*out = 0; *out < PD_COUNT(names); ++*out)
        if (strcmp(name, names[*out]) == 0) return PD_OK;
    return pd_fail(err, PD_UNSUPPORTED, "its dtype %.32s is not supported (these are: BF16, F16, F32, F8_E4M3)", name);
}

static pd_status check_shape(const json_t *entry, pd_shape want, pd_error *err) {
    const json_t *shape = json_object_get(entry, "shape");
    if (!json_is_array(shape)) return pd_fail(err, PD_INVALID, "it has no shape");
    size_t rank = json_array_size(shape);
    json_int_t n_rows = rank < 2 ? 1 : json_integer_value(json_array_get(shape, rank - 2));
    json_int_t n_columns = rank < 1 ? 1 : json_integer_value(json_array_get(shape, rank - 1));
    bool stacked_as_wanted =
        want.n_matrices ? rank == 3 && json_integer_value(json_array_get(shape, 0)) == want.n_matrices : rank <= 2;
    if (stacked_as_wanted && n_rows == want.n_rows && n_columns == want.n_columns) return PD_OK;
    char got[64] = {0};
    json_dumpb(shape, got, sizeof got - 1, 0);
    if (want.n_matrices)
        return pd_fail(err, PD_INVALID, "its shape is %s, but config.json implies [%u, %u, %u]", got, want.n_matrices,
                       want.n_rows, want.n_columns);
    if (want.n_rows == 1)
        return pd_fail(err, PD_INVALID, "its shape is %s, but config.json implies [%u]", got, want.n_columns);
    return pd_fail(err, PD_INVALID, "its shape is %s, but config.json implies [%u, %u]", got, want.n_rows,
                   want.n_columns);
}

static pd_status read_tensor(const pd_safetensors *file, const char *name, pd_shape shape, pd_tensor *out,
                             pd_error *err) {
    json_t *entry = json_object_get(file->header, name);
    extent place;
    if (!read_extent(name, entry, &place)) return pd_fail(err, PD_INVALID, "it is missing");
    PD_TRY(read_type(entry, &out->type, err));
    PD_TRY(check_shape(entry, shape, err));
    uint64_t size = pd_shape_size(shape) * pd_dtype_size(out->type);
    if (place.end - place.begin != size)
        return pd_fail(err, PD_INVALID,
                       "its data_offsets span %" PRIu64 " bytes, but its shape and dtype need %" PRIu64,
                       place.end - place.begin, size);
    out->fd = file->fd;
    out->offset = file->data_offset + place.begin;
    out->data = file->bytes + out->offset;
    return PD_OK;
}

pd_status pd_safetensors_get(const pd_safetensors *file, const char *name, pd_shape shape, pd_tensor *out,
                             pd_error *err) {
    pd_status status = read_tensor(file, name, shape, out, err);
    if (status != PD_OK) pd_error_prefix(err, "%s: the tensor %s", file->path, name);
    return status;
}

static bool has_changed(const pd_safetensors *file) {
    struct stat now;
    return fstat(file->fd, &now) != 0 || memcmp(&now.st_mtim, &file->stat.st_mtim, sizeof now.st_mtim) != 0;
}

pd_status pd_safetensors_identify(const pd_safetensors *file, pd_buf *identity, pd_error *err) {
    pd_status status = pd_file_checksums(file->fd, file->size, identity, err);
    if (status == PD_OK && has_changed(file)) status = pd_fail(err, PD_IO, "it changed while it was being loaded");
    if (status != PD_OK) pd_error_prefix(err, "%s", file->path);
    return status;
}
