// Starts the console's bulk action and follows it, through lost answers and restarts of the console.

import { call, NoAnswer } from './api.js';
import { byId, clock, counted, pause } from './dom.js';
import { announce, reported } from './notices.js';

/** @typedef {import('./api.js').Job} Job */

export const WORDS = {
  replay: { verb: 'Replay', doing: 'Replaying', done: 'Replayed', style: 'primary' },
  discard: { verb: 'Discard', doing: 'Discarding', done: 'Discarded', style: 'danger' },
};
const UNKNOWN = 'The console has no record of the action, so its outcome is unknown. The list shows what is left.';

/** @param {Job} job */
const share = ({ done, total }) => `${done.toLocaleString('en')} of ${counted(total, 'dead letter')}`;

/** @param {Job} job @param {string} [preface] */
function showOutcome(job, preface = '') {
  const { verb, done } = WORDS[job.action];
  localStorage.setItem('job-seen', job.id);
  if (job.errors.length) {
    return announce(`${preface}${verb} failed${job.done ? ' in part' : ''}. ${done} ${share(job)}.\n${job.errors.join('\n')}`, { isFailure: true });
  }
  announce(preface + (job.done === job.total ? `${done} ${counted(job.total, 'dead letter')}.` : `Stopped. ${done} ${share(job)}.`));
}

/** Shows how a job ended while this browser was not watching.
 * @param {Job} job
 */
export function showIfMissed(job) {
  if (localStorage.getItem('job-seen') !== job.id) showOutcome(job, `The bulk action of ${clock(job.started_at)} UTC: `);
}

/** Asks until the console answers. */
async function latestJob() {
  for (;;) {
    try {
      return (await call('status')).job;
    } catch {
      announce('The console does not answer, and the action may be going on. Asking again…', { isFailure: true });
      await pause(1000);
    }
  }
}

/** Ends when the job does.
 * @param {string} id
 */
export async function follow(id) {
  for (;;) {
    const job = await latestJob();
    if (job?.id !== id) return announce(UNKNOWN, { isFailure: true });
    if (!job.is_running) return showOutcome(job);
    announce(`${job.is_stopping ? 'Stopping' : WORDS[job.action].doing}: ${share(job)}`, { progress: { max: job.total, value: job.done } });
    await pause(250);
  }
}

/** Returns the job's id, or nothing if the console refused the order.
 * @param {object} order
 */
export async function start(order) {
  const id = crypto.getRandomValues(new Uint32Array(3)).join('-');
  for (let isRepeat = false; ; isRepeat = true) {
    try {
      await call('start', { ...order, id });
      return id;
    } catch (error) {
      if (!(error instanceof NoAnswer)) {
        const why = error instanceof Error ? error.message : error;
        const text = isRepeat ? `An answer was lost, so some may have been done. The list shows what is left. (${why})` : `Nothing was changed: ${why}.`;
        return announce(text, { isFailure: true });
      }
      // The order may have arrived. If it did not, its id makes it safe to send again, but only soon.
      if (isRepeat) return id;
      await pause(500);
    }
  }
}

byId('job-stop').onclick = () => reported(() => call('stop'));
