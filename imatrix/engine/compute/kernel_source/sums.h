#ifdef FLOAT32
/* Adds the squares and the values of the rows x[inputs[i]] to two rows of doubles. */
EXPORT
void accumulate(const char *x, int64_t x_stride, const int64_t *inputs, int64_t count,
                int64_t length, double *restrict squares, double *restrict sums) {
    int64_t i = 0;
#define ROW(i) ((const float *)(x + inputs[i] * x_stride))
    for (; i + 4 <= count; i += 4) {
        const float *p = ROW(i), *q = ROW(i + 1), *r = ROW(i + 2), *s = ROW(i + 3);
        for (int64_t k = 0; k < length; k++) {
            double a = p[k], b = q[k], c = r[k], d = s[k];
            squares[k] += (a * a + b * b) + (c * c + d * d);
            sums[k] += (a + b) + (c + d);
        }
    }
    for (; i < count; i++) {
        const float *p = ROW(i);
        for (int64_t k = 0; k < length; k++) {
            squares[k] += (double)p[k] * p[k];
            sums[k] += p[k];
        }
    }
}
#endif
