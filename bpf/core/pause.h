/* SPDX-License-Identifier: MIT */
/* Flow control frames, on interfaces that deliver them. The library does the pausing. */
#pragma once

#include "packet.h"

enum {
	ETHERTYPE_MAC_CONTROL = 0x8808,
	CONTROL_PAUSE = 0x0001,
	CONTROL_PRIORITY_PAUSE = 0x0101,
	PRIORITIES = 8,
	BITS_PER_QUANTUM = 512,
};

static __always_inline void note_pause(const __u8 *frame, const __u8 *end)
{
	const __u8 *control = frame + ETH_LEN;
	const struct device *device;
	struct pauses *pauses;
	bool all;
	__u64 at;

	if (control + 4 + 2 * PRIORITIES > end || be16(control - 2) != ETHERTYPE_MAC_CONTROL)
		return;
	/* No bridge forwards this address, so the frame is from the link's other end. */
	if (be32(frame) != 0x0180c200 || be16(frame + 4) != 0x0001)
		return;
	all = be16(control) == CONTROL_PAUSE;
	device = element(&xr_device, 0);
	pauses = element(&xr_pauses, 0);
	if (!device || !pauses || (!all && be16(control) != CONTROL_PRIORITY_PAUSE))
		return;

	COUNT(pause_frames);
	at = now(device);
	for (int priority = 0; priority < PRIORITIES; priority++) {
		__u64 quanta = all ? be16(control + 2) : be16(control + 4 + 2 * priority);

		if (all || control[3] >> priority & 1)
			WRITE_ONCE(pauses->until[priority],
				   at + quanta * BITS_PER_QUANTUM * 1000 / device->link_speed);
	}
}
