/* Gives the CPU graphs, so that the path that a GPU takes through the runner is tested everywhere. Like a real graph, a
 * recording keeps each operation's arguments by value, addresses included. One device at a time can have them. */
#ifndef PD_TESTS_MODEL_FAKE_GRAPHS_H
#define PD_TESTS_MODEL_FAKE_GRAPHS_H

#include "attention/attention.h"

/* Recordings last until the test ends. */
void fake_graphs_install(pd_device *device, pd_attn *attn);
uint32_t fake_graphs_n_replays(void);

#endif
