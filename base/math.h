/* Small integer helpers. The macros evaluate their arguments more than once. */
#ifndef PD_BASE_MATH_H
#define PD_BASE_MATH_H

#define PD_MIN(a, b) ((a) < (b) ? (a) : (b))
#define PD_MAX(a, b) ((a) > (b) ? (a) : (b))
#define PD_DIV_UP(n, d) (((n) + (d)-1) / (d))
#define PD_ROUND_UP(n, multiple) (PD_DIV_UP(n, multiple) * (multiple))
#define PD_COUNT(array) (sizeof(array) / sizeof((array)[0]))

#endif
