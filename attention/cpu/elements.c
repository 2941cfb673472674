#include "attention/cpu/elements.h"

#include "base/math.h"

#include <math.h>
#include <string.h>

enum { RUN = 64 };

/* Elements side by side, as base/dtype.h takes them. */
typedef union {
    float floats[RUN];
    uint16_t halves[RUN];
    uint8_t bytes[RUN];
} run;

void pd_flash_read_elements(float *to, const char *from, pd_sdpa_type type, int64_t stride, size_t count) {
    const pd_dtype packed_type = pd_flash_dtype(type);
    const size_t packed_size = pd_dtype_size(packed_type);
    for (size_t done = 0; done < count; done += RUN) {
        const size_t n = PD_MIN(count - done, (size_t)RUN);
        run packed = {0};
        for (size_t i = 0; i < n; i++) {
            const char *element = from + (done + i) * stride;
            switch (type) {
            case PD_SDPA_F32: memcpy(&packed.floats[i], element, sizeof(float)); break;
            case PD_SDPA_FP8_E4M3: packed.bytes[i] = (uint8_t)*element; break;
            case PD_SDPA_FP8_E5M2: packed.halves[i] = (uint16_t)((uint8_t)*element << 8); break;
            default: memcpy(&packed.halves[i], element, sizeof(uint16_t));
            }
        }
        for (size_t i = 0; i < n; i += VEC_LANES)
            vec_store_some(to + done + i, n - i, load_elements((const char *)&packed + i * packed_size, packed_type));
    }
}

/* In one step, since rounding to float16 first could move a value onto a tie. */
static float round_to_e5m2(float value) {
    if (isnan(value)) return value;
    const float magnitude = fminf(fabsf(value), pd_flash_fp8_max(PD_SDPA_FP8_E5M2));
    const float step = ldexpf(1, ilogbf(fmaxf(magnitude, 0x1p-14F)) - 2);
    return copysignf(rintf(magnitude / step) * step, value);
}

void pd_flash_write_elements(char *to, pd_sdpa_type type, int64_t stride, const float *from, size_t count, float gain) {
    for (size_t done = 0; done < count; done += RUN) {
        const size_t n = PD_MIN(count - done, (size_t)RUN);
        float values[RUN];
        run packed;
        for (size_t i = 0; i < n; i++)
            values[i] = type == PD_SDPA_FP8_E5M2 ? round_to_e5m2(from[done + i] * gain) : from[done + i] * gain;
        pd_from_f32(&packed, pd_flash_dtype(type), values, n);
        for (size_t i = 0; i < n; i++) {
            char *element = to + (done + i) * stride;
            switch (type) {
            case PD_SDPA_F32: memcpy(element, &packed.floats[i], sizeof(float)); break;
            case PD_SDPA_FP8_E4M3: *element = (char)packed.bytes[i]; break;
            case PD_SDPA_FP8_E5M2: *element = (char)(packed.halves[i] >> 8); break;
            default: memcpy(element, &packed.halves[i], sizeof(uint16_t));
            }
        }
    }
}
