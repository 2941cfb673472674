/* A doubly linked list whose links live in its members, so that it never allocates. Zero-initialise it. */
#ifndef PD_BASE_LIST_H
#define PD_BASE_LIST_H

#include <stddef.h>

typedef struct pd_link {
    struct pd_link *previous, *next;
} pd_link;

typedef struct {
    pd_link *first, *last;
} pd_list;

/* The `type` whose `member` this link is. */
#define PD_OWNER(link, type, member) ((type *)(void *)((char *)(link)-offsetof(type, member)))

/* At the end if `before` is NULL. */
static inline void pd_list_insert(pd_list *list, pd_link *link, pd_link *before) {
    link->next = before;
    link->previous = before ? before->previous : list->last;
    *(link->previous ? &link->previous->next : &list->first) = link;
    *(before ? &before->previous : &list->last) = link;
}

static inline void pd_list_append(pd_list *list, pd_link *link) { pd_list_insert(list, link, NULL); }

static inline void pd_list_remove(pd_list *list, pd_link *link) {
    *(link->previous ? &link->previous->next : &list->first) = link->next;
    *(link->next ? &link->next->previous : &list->last) = link->previous;
}

/* Removes the first link, or returns NULL. */
static inline pd_link *pd_list_pop(pd_list *list) {
    pd_link *link = list->first;
    if (!link) return NULL;
    list->first = link->next;
    *(link->next ? &link->next->previous : &list->last) = NULL;
    return link;
}

#endif
