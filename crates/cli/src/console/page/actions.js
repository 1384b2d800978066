// Replaying and discarding: the confirmation, and the progress of the job.

import { call, visitor } from './api.js';
import { byId, counted, tell } from './dom.js';

/** @typedef {import('./api.js').Job} Job */

const WORDS = {
  replay: { verb: 'Replay', doing: 'Replaying', done: 'Replayed', style: 'primary' },
  discard: { verb: 'Discard', doing: 'Discarding', done: 'Discarded', style: 'danger' },
};

/** @param {boolean} toAll */
export const audience = (toAll) =>
  toAll ? 'The replay goes to a topic, so each of its subscribers gets it.' : 'Only the group that failed gets the replay.';

/** Shows an outcome, or the progress of a running job.
 * @param {string} text
 * @param {Job} [running]
 */
export function announce(text, running) {
  byId('job').hidden = false;
  byId('job-text').textContent = text;
  byId('job-bar').hidden = byId('job-stop').hidden = !running;
  byId('job-close').hidden = Boolean(running);
  if (running) Object.assign(byId('job-bar'), { max: running.total, value: running.done });
}

/** Ends when the job does. */
export async function followJob() {
  for (;;) {
    const { job } = await call('status');
    if (!job) return;
    const [{ doing, done }, all] = [WORDS[job.action], counted(job.total, 'dead letter')];
    const share = `${job.done.toLocaleString('en')} of ${all}`;
    if (!job.is_running) {
      if (job.error) return announce(`${WORDS[job.action].verb} failed: ${job.error}`);
      return announce(job.done === job.total ? `${done} ${all}.` : `Stopped. ${done} ${share}.`);
    }
    announce(`${job.is_stopping ? 'Stopping' : doing}: ${share}`, job);
    await new Promise((resolve) => setTimeout(resolve, 250));
  }
}

/** Gives whether the operator agreed, and the job has started.
 * @param {Job['action']} action
 * @param {object} target
 * @param {number} count
 * @param {string[]} scope Says which ones, a line at a time.
 * @param {boolean} toAll
 */
export async function propose(action, target, count, scope, toAll) {
  const [dialog, rate, { verb, style }] = [byId('confirm', HTMLDialogElement), byId('rate', HTMLInputElement), WORDS[action]];
  byId('confirm-title').textContent = `${verb} ${counted(count, 'dead letter')}?`;
  byId('confirm-scope').textContent = scope.join('\n');
  byId('confirm-text').textContent =
    action === 'replay' ? `${audience(toAll)} A dead letter is removed once its replay is stored.` : 'This cannot be undone.';
  Object.assign(byId('confirm-yes'), { textContent: verb, className: style });
  byId('rate-label').hidden = rate.disabled = action !== 'replay' || count === 1;
  dialog.returnValue = '';
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  if (dialog.returnValue !== 'yes') return false;
  await call('start', { action, target, rate: (!rate.disabled && rate.valueAsNumber) || null, visitor: visitor() });
  return true;
}

byId('confirm-form').onsubmit = (event) => {
  event.preventDefault();
  byId('confirm', HTMLDialogElement).close('yes');
};
byId('confirm-no').onclick = () => byId('confirm', HTMLDialogElement).close();
byId('job-stop').onclick = () => call('stop').catch((error) => tell('problem', error));
byId('job-close').onclick = () => (byId('job').hidden = true);
