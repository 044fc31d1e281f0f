/* SPDX-License-Identifier: MIT */
/* Carrying out a plan: here, or by handing it to the library. */
#pragma once

#include "inbox.h"
#include "receive.h"
#include "reply.h"

/* How often a QP reports CE marks on packets that would not otherwise be reported. */
enum {
	CONGESTION_REPORT_NS = 50000
};

/* Does the operation on device memory, and builds any reply. */
STEP execute(struct packet *p, struct qp *qp)
{
	struct record *r = &p->record;
	bool touches_memory = r->action != ACTION_NONE || r->read_length;

	if (!p->plan.needs_library) {
		if (r->action == ACTION_ATOMIC ? run_atomic(p, qp)
					       : r->action && place_short(p) && place_payload(p))
			return STOP;
		if (touches_memory)
			COUNT(placed_in_xdp);
		r->action = ACTION_NONE;
	}
	if (!r->reply || r->flags & FLAG_DEFERRED)
		return GO_ON;
	if (build_reply(p, qp))
		return STOP;
	p->next.fetches_answered += r->reply >= REPLY_ATOMIC;
	r->reply = REPLY_NONE;
	return GO_ON;
}

/* Makes the plan's state the QP's. Nothing can fail from here on. */
STEP advance(struct packet *p, struct qp *qp)
{
	const struct record *r = &p->record;
	struct responder *next = &p->next;
	struct key *k;

	if (r->flags & FLAG_QUEUED) {
		next->queued++;
		next->reads_queued += !!(r->flags & FLAG_TAKES_READ_SLOT);
		next->ack_queued = r->reply == REPLY_ACK && r->syndrome == SYNDROME_ACK;
	}
	if (next->next_replay != qp->responder.next_replay && !r->fault)
		qp->replay_psns[r->replay_slot % MAX_READS] = p->h.psn + 1;
	if (p->plan.invalidates && (k = key_record(p, p->h.immediate)))
		WRITE_ONCE(k->access, 0);
	if (r->notices)
		__sync_fetch_and_and(&qp->notices, ~(__u32)r->notices);
	p->to.notices = 0;
	next->packets += 1 + p->h.followers;
	next->bytes += span_length(&p->h);
	if (p->plan.claims_receive)
		finish_claim(p);
	qp->responder = *next;
	return GO_ON;
}

static __always_inline bool worth_reporting(struct packet *p)
{
	const struct record *r = &p->record;

	if (r->flags & FLAG_CONGESTED &&
	    arrival_time(p) - p->next.congestion_reported_at >= CONGESTION_REPORT_NS) {
		p->next.congestion_reported_at = arrival_time(p);
		return true;
	}
	return r->flags & (FLAG_QUEUED | FLAG_DEFERRED | FLAG_COMPLETES) || r->fault ||
	       r->notices || p->plan.needs_library;
}

/*
 * A SEND to ordinary memory can be acknowledged from the inbox, because its
 * bytes may not be looked at before the completion that follows them there.
 */
static __always_inline bool can_answer_now(const struct packet *p)
{
	if (p->plan.behind)
		return false;
	return !p->plan.needs_library || (p->plan.may_ack_early && p->inbox.fill < INBOX_BACKLOG);
}

/*
 * The hook's replies leave by another queue than the library's frames, and either may
 * overtake the other. Where that matters, the library has asked to send the replies too.
 * A duplicate may mean that its process is stopped, and so takes them back.
 */
static __always_inline bool library_answers(const struct packet *p, struct qp *qp)
{
	const struct record *r = &p->record;
	const struct inbox *inbox;

	if (p->envelope.past_hook) {
		/* No later answer may overtake one with data. */
		if (r->reply >= REPLY_ATOMIC)
			WRITE_ONCE(qp->library_answers, 1);
		return true;
	}
	if (READ_ONCE(qp->library_answers)) {
		if (!(r->flags & FLAG_DUPLICATE))
			return true;
		WRITE_ONCE(qp->library_answers, 0);
	}
	return r->flags & FLAG_COMPLETES && !r->fault && (inbox = inbox_of(p)) &&
	       READ_ONCE(inbox->library_acks);
}

/* Makes sure of inbox space before changing anything, so that a full inbox is only a loss. */
STEP commit(struct packet *p, struct qp *qp)
{
	struct record *r = &p->record;

	r->msn = p->next.msn;
	if (p->h.train_at && r->action)
		p->plan.needs_library = true;
	if (p->plan.needs_library && open_inbox(p))
		return STOP;
	if (!can_answer_now(p)) {
		r->flags |= FLAG_QUEUED;
	} else if (r->reply && library_answers(p, qp)) {
		if (open_inbox(p))
			return STOP;
		/* A request that a full inbox dropped would never come back as a duplicate. */
		if (p->inbox.fill <= INBOX_REQUEST_SHARE)
			r->flags |= FLAG_DEFERRED;
	}
	if (r->reply && !(r->flags & (FLAG_QUEUED | FLAG_DEFERRED)) && !can_carry_reply(p, qp))
		r->flags |= FLAG_QUEUED;
	p->plan.reported = worth_reporting(p);
	if (p->plan.reported && reserve_entry(p, INBOX_REQUEST_SHARE))
		return STOP;
	if (!(r->flags & FLAG_QUEUED) && execute(p, qp))
		return DROP(bad_state);
	advance(p, qp);
	if (!p->plan.reported)
		return GO_ON;
	if (r->flags & FLAG_QUEUED || p->plan.needs_library)
		COUNT(passed_to_library);
	/* execute has cleared the action if it did it. */
	return append_entry(p, r->action == ACTION_WRITE || r->action == ACTION_RECEIVE);
}
