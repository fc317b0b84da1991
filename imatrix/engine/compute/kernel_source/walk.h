/* Answers the engine for the nodes that a pass has nothing to do with, which in a deep model are
 * nearly all. The others go on to graph/hook.py. */
#include <stdbool.h>
#include <stdint.h>

/* `index` is the last node's. Of the first `count`, only those that are `wanted` go to `call`. */
typedef struct {
    int64_t index, count, flags_at, compute, skipped;
    const uint8_t *wanted;
    bool (*call)(char *node, bool asking, void *user);
} walk;

#ifdef _WIN32
__declspec(dllexport)
#endif
bool pass_node(char *node, bool asking, walk *w) {
    if (!asking || ++w->index >= w->count || w->wanted[w->index]) return w->call(node, asking, 0);
    int32_t *flags = (int32_t *)(node + w->flags_at);
    if (*flags & w->compute) *flags ^= w->compute | w->skipped;
    return false;
}
