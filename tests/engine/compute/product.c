/* Follows the kernel's source. Multiplies the rows on standard input by the weight before them. */
#include <stdio.h>
#include <stdlib.h>

static char *take_input(int64_t size) {
    char *data = malloc(size);
    if (fread(data, 1, size, stdin) != (size_t)size) exit(2);
    return data;
}

int main(void) {
    int64_t *sizes = (int64_t *)take_input(40), count = sizes[0], order[64], bounds[] = {0, count};
    weight w = {0, sizes[2] / sizes[3] * sizes[4], sizes[1], sizes[2], sizes[3], sizes[4], 0};
    w.data = take_input(w.features * w.stride);
    int64_t stride = 4 * w.length;
    char *x = take_input(count * stride), *y = malloc(4 * count * w.features);
#ifndef FLOAT32
    char *narrowed = malloc(count * narrow_bytes(w.length));
    narrow(x, stride, count, w.length, narrowed);
    x = narrowed, stride = narrow_bytes(w.length);
#endif
    for (int i = 0; i < 64; i++) order[i] = i;
    routing r = {order, bounds, order, order, 1};
    multiply(&w, &r, 0, w.features, x, stride, y, 4 * w.features, 0, malloc(scratch_bytes()));
    fwrite(y, 4, count * w.features, stdout);
    return is_emulated();
}
