/* What the server offers to the calls that it serves. */
#ifndef KILN_SERVER_H
#define KILN_SERVER_H

#include "kiln_rpc.h"

enum { KILN_ERROR_TOO_LARGE = -1004 }; /* the status of a call whose result fits no reply */

/* Ends any session, and tells the host so. */
void kiln_rpc_announce_boot(void);

/* The port's clock, less the time that this call has spent on heartbeats. */
uint64_t kiln_rpc_working_time(void);

#endif
