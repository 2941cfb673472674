#include "base/dtype.h"
#include "tests/support/check.h"

#include <math.h>

static float widen(uint16_t code, pd_dtype type) {
    float value;
    pd_to_f32(&value, &code, type, 1);
    return value;
}

static uint16_t narrow(float value, pd_dtype type) {
    uint16_t code = 0;
    pd_from_f32(&code, type, &value, 1);
    return code;
}

TEST(known_values) {
    CHECK(widen(0x3c00, PD_F16) == 1 && widen(0xfbff, PD_F16) == -65504 && widen(1, PD_F16) == 0x1p-24F);
    CHECK(widen(0x3f80, PD_BF16) == 1 && widen(0xc049, PD_BF16) == -3.140625F);
    CHECK(widen(0x38, PD_FP8_E4M3) == 1 && widen(0x7e, PD_FP8_E4M3) == 448 && widen(1, PD_FP8_E4M3) == 0x1p-9F);
}

TEST(every_code_survives_and_ties_go_to_even) {
    static const struct {
        pd_dtype type;
        uint16_t largest;
    } formats[] = {{PD_F16, 0x7bff}, {PD_BF16, 0x7f7f}, {PD_FP8_E4M3, 0x7e}};
    for (size_t f = 0; f < 3; f++)
        for (uint16_t code = 0; code < formats[f].largest; code++) {
            pd_dtype type = formats[f].type;
            float low = widen(code, type), middle = low + (widen(code + 1, type) - low) / 2;
            CHECK_EQ(narrow(low, type), code);
            CHECK_EQ(narrow(middle, type), code + code % 2);
            CHECK_EQ(narrow(nextafterf(middle, INFINITY), type), code + 1);
        }
}

TEST(overflow_and_nan) {
    CHECK(isinf(widen(narrow(65520, PD_F16), PD_F16)));
    CHECK(widen(narrow(-1e9F, PD_FP8_E4M3), PD_FP8_E4M3) == -448);
    for (pd_dtype type = PD_F16; type <= PD_FP8_E4M3; type++) CHECK(isnan(widen(narrow(NAN, type), type)));
}
