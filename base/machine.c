#include "base/machine.h"

#include "base/math.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CGROUP_ROOT "/sys/fs/cgroup"
enum { LINE_BYTES = 1024 };

/* Finds the first line of a file that starts with `key`, and gives the rest of it. */
static bool read_line(const char *folder, const char *name, const char *key, char rest[LINE_BYTES]) {
    char path[PATH_MAX], line[LINE_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    if (found) snprintf(rest, LINE_BYTES, "%.*s", (int)strcspn(line + strlen(key), "\n"), line + strlen(key));
    return found;
}

/* 0 for what is missing or unlimited, which control groups spell "max" or -1. */
static uint64_t read_number(const char *folder, const char *name, const char *key) {
    char text[LINE_BYTES];
    long long number = read_line(folder, name, key, text) ? strtoll(text, NULL, 10) : 0;
    return number > 0 ? (uint64_t)number : 0;
}

/* A limit of any ancestor binds too, so callers walk from here up to the root. */
typedef struct {
    char path[sizeof CGROUP_ROOT + LINE_BYTES];
} cgroup;

static cgroup own_cgroup(void) {
    cgroup group = {CGROUP_ROOT};
    read_line("/proc/self", "cgroup", "0::", group.path + strlen(CGROUP_ROOT));
    return group;
}

static bool to_parent(cgroup *group) {
    char *slash = strrchr(group->path + strlen(CGROUP_ROOT), '/');
    if (slash) *slash = '\0';
    return slash != NULL;
}

/* Rounds down: threads that overdraw a quota are all stopped for the rest of its period. */
static uint64_t within_quota(uint64_t n_cores, uint64_t quota_us, uint64_t period_us) {
    return quota_us && period_us ? PD_MIN(n_cores, quota_us / period_us) : n_cores;
}

/* Two threads of one core share its vector units, so the second adds only waiting. */
static uint64_t count_allowed_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        char folder[64], siblings[LINE_BYTES];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%zu/topology", cpu);
        size_t first = read_line(folder, "thread_siblings_list", "", siblings) ? strtoul(siblings, NULL, 10) : cpu;
        CPU_SET(first, &cores);
    }
    return (uint64_t)CPU_COUNT(&cores);
}

uint32_t pd_usable_cores(void) {
    uint64_t n_cores = within_quota(count_allowed_cores(), read_number(CGROUP_ROOT "/cpu", "cpu.cfs_quota_us", ""),
                                    read_number(CGROUP_ROOT "/cpu", "cpu.cfs_period_us", ""));
    cgroup group = own_cgroup();
    do {
        char text[LINE_BYTES], *period;
        if (!read_line(group.path, "cpu.max", "", text)) continue;
        uint64_t quota_us = strtoull(text, &period, 10);
        n_cores = within_quota(n_cores, quota_us, strtoull(period, NULL, 10));
    } while (to_parent(&group));
    return (uint32_t)PD_MAX(n_cores, 1);
}

static void apply_memory_limit(uint64_t limit, uint64_t used, uint64_t *free_bytes, uint64_t *total_bytes) {
    if (!limit) return;
    *total_bytes = PD_MIN(*total_bytes, limit);
    *free_bytes = PD_MIN(*free_bytes, limit - PD_MIN(used, limit));
}

void pd_usable_memory(uint64_t *free_bytes, uint64_t *total_bytes) {
    *total_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    *free_bytes = read_number("/proc", "meminfo", "MemAvailable:") * 1024;
    if (!*free_bytes) *free_bytes = *total_bytes;
    apply_memory_limit(read_number(CGROUP_ROOT "/memory", "memory.limit_in_bytes", ""),
                       read_number(CGROUP_ROOT "/memory", "memory.stat", "total_rss "), free_bytes, total_bytes);
    cgroup group = own_cgroup();
    do {
        apply_memory_limit(read_number(group.path, "memory.max", ""), read_number(group.path, "memory.stat", "anon "),
                           free_bytes, total_bytes);
    } while (to_parent(&group));
}
