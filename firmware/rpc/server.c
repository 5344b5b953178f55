/* Sessions, and the rule that a request runs once however often it arrives. */
#include "kiln_frame.h"
#include "kiln_port.h"
#include "kiln_server.h"

enum { OPEN = 0x01, CALL, REPLY = 0x81, BUSY, DAMAGED, NO_SESSION, BOOT, FAULT };
enum { DONE, NO_SUCH_FUNCTION, WRONG_ARGUMENTS, FAILED };
enum {
    WINDOW = 1024, /* sequence numbers this close to the last one belong to the session */
    PULSES_PER_BEAT = KILN_PULSE_HZ / 5,
    FAULT_COPIES = 3 /* nobody can ask again */
};

static bool in_session;
static uint8_t pulses;
static uint32_t opening_sequence;
static kiln_message reply; /* to the latest request, kept for a retry */
static volatile uint32_t ticks_in_beats;

static void notify(uint8_t kind, uint32_t sequence) {
    const kiln_message notice = {.kind = kind, .sequence = sequence};
    kiln_frame_send(&notice);
}

static void open_session(uint32_t sequence) {
    in_session = true;
    opening_sequence = sequence;
    reply = (kiln_message){
        .kind = REPLY,
        .sequence = sequence,
        .box = {.count = 2, .words = {{KILN_PROTOCOL_VERSION}, {KILN_MAX_DATA}}},
    };
}

static void execute(const kiln_message *request) {
    reply = (kiln_message){.kind = REPLY, .sequence = request->sequence};
    if (request->code >= kiln_app.function_count) {
        reply.code = NO_SUCH_FUNCTION;
        return;
    }
    const kiln_function *function = &kiln_app.functions[request->code];
    if (request->box.count != function->argument_count) {
        reply.code = WRONG_ARGUMENTS;
        return;
    }
    pulses = 0;
    ticks_in_beats = 0;
    kiln_port_clock_start();
    int status = function->call(&request->box, &reply.box);
    kiln_port_clock_stop();
    if (status == 0 && reply.box.bytes.size > KILN_MAX_DATA) status = KILN_ERROR_TOO_LARGE;
    if (status != 0) {
        reply.code = FAILED;
        reply.box = (kiln_box){.count = 1, .words = {{.i = status}}};
    }
}

static void serve(const kiln_message *request) {
    const uint32_t ahead = request->sequence - reply.sequence;
    const bool is_stale = in_session && ahead >= (uint32_t)-WINDOW;
    if (request->kind == OPEN) {
        if (!in_session || request->sequence != opening_sequence) {
            open_session(request->sequence);
        } else if (ahead != 0) {
            return; /* a late copy must not rewind the session */
        }
    } else if (request->kind != CALL || is_stale) {
        return;
    } else if (!in_session || ahead > WINDOW) {
        notify(NO_SESSION, request->sequence);
        return;
    } else if (ahead != 0) {
        execute(request);
    }
    kiln_frame_send(&reply);
}

void kiln_rpc_announce_boot(void) {
    in_session = false;
    notify(BOOT, 0);
}

void kiln_rpc_receive(uint8_t byte) {
    kiln_message request;
    const kiln_frame_result result = kiln_frame_receive(byte, &request);
    if (result == KILN_FRAME_COMPLETE) serve(&request);
    if (result == KILN_FRAME_DAMAGED) notify(DAMAGED, 0);
}

void kiln_rpc_pulse(void) {
    if (++pulses < PULSES_PER_BEAT) return;
    pulses = 0;
    const uint64_t start = kiln_port_clock();
    notify(BUSY, reply.sequence);
    ticks_in_beats += (uint32_t)(kiln_port_clock() - start);
}

uint64_t kiln_rpc_working_time(void) {
    uint32_t beats;
    uint64_t now;
    do {
        beats = ticks_in_beats;
        now = kiln_port_clock();
    } while (beats != ticks_in_beats);
    return now - beats;
}

void kiln_rpc_fault(kiln_fault_kind kind, uint32_t cause, uintptr_t pc) {
    const kiln_message report = {
        .kind = FAULT,
        .code = (uint8_t)kind,
        .box = {.count = 3, .words = {{cause}, {(uint32_t)pc}, {(uint32_t)((uint64_t)pc >> 32)}}},
    };
    for (int copy = 0; copy < FAULT_COPIES; copy++) kiln_frame_send(&report);
}
