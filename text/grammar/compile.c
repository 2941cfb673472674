#include "text/grammar/compiled.h"

#include "text/grammar/reply.h"

#include <stdlib.h>

enum { MAX_SPACES = 40 }; /* in a row: a new line, indented by four at nine levels */

typedef struct {
    const pd_grammar_spec *spec;
    pd_grammar *grammar;
} task;

static bool reads_text(const pd_machine *machine) {
    for (uint32_t byte = 0; byte < PD_END_OF_REPLY; byte++)
        if (pd_machine_map(machine, machine->start)[byte]) return true;
    return false;
}

static void compile(pd_work *work, void *context) {
    const pd_grammar_spec *spec = ((task *)context)->spec;
    pd_grammar *grammar = ((task *)context)->grammar;
    pd_nfa nfa;
    pd_nfa_init(&nfa, work);
    pd_draft_machine draft = pd_determinize(&nfa, pd_reply_build(&nfa, spec, grammar->vocabulary->writable));
    pd_nfa_free(&nfa);
    if (!reads_text(&draft.machine)) pd_work_fail(work, PD_INVALID, "only an empty output can meet it");
    draft.machine.max_spaces = spec->content.is_compact ? 0 : MAX_SPACES;
    pd_store_masks(work, &draft, grammar->vocabulary, &grammar->masks);

    pd_machine *kept = &grammar->machine;
    kept->start = draft.machine.start;
    kept->max_spaces = draft.machine.max_spaces;
    kept->states = pd_work_export(work, draft.machine.states, draft.n_states * sizeof *kept->states);
    kept->maps = pd_work_export(work, draft.machine.maps, draft.n_map_bytes);
    kept->moves = pd_work_export(work, draft.machine.moves, draft.n_moves * sizeof *kept->moves);
    kept->returns = pd_work_export(work, draft.machine.returns, draft.n_returns * sizeof *kept->returns);
    grammar->size_bytes = sizeof *grammar + work->exported_bytes;
    atomic_fetch_add(&grammar->vocabulary->grammar_bytes, grammar->size_bytes);
}

pd_status pd_grammar_compile(pd_vocabulary *vocabulary, const pd_grammar_spec *spec, size_t input_bytes,
                             pd_grammar **out, pd_error *err) {
    pd_grammar *grammar = calloc(1, sizeof *grammar);
    if (!grammar) return pd_fail_no_memory(err);
    atomic_init(&grammar->n_references, 1);
    atomic_fetch_add(&vocabulary->n_references, 1);
    grammar->vocabulary = vocabulary;
    grammar->format = spec->format;
    pd_status status = pd_work_run(compile, &(task){spec, grammar}, input_bytes, err);
    if (status == PD_OK)
        *out = grammar;
    else
        pd_grammar_release(grammar);
    return status;
}

size_t pd_grammar_size_bytes(const pd_grammar *grammar) { return grammar->size_bytes; }

void pd_grammar_release(pd_grammar *grammar) {
    if (!grammar || atomic_fetch_sub(&grammar->n_references, 1) > 1) return;
    atomic_fetch_sub(&grammar->vocabulary->grammar_bytes, grammar->size_bytes);
    pd_vocabulary_release(grammar->vocabulary);
    free(grammar->machine.states);
    free(grammar->machine.maps);
    free(grammar->machine.moves);
    free(grammar->machine.returns);
    free(grammar->masks.of_state);
    free(grammar->masks.layers);
    free(grammar->masks.words);
    free(grammar);
}
