// The confirmation of a replay or a discard.

import { byId, counted } from './dom.js';
import { WORDS } from './job.js';

/** @param {boolean} toAll */
export const audience = (toAll) =>
  toAll ? 'The replay goes to a topic, so each of its subscribers gets it.' : 'Only the group that failed gets the replay.';

/** Returns the rate that the operator chose, or nothing if the operator did not agree.
 * @param {import('./api.js').Job['action']} action
 * @param {number} count
 * @param {string[]} scope Says which ones, a line at a time.
 * @param {boolean} toAll
 */
export async function propose(action, count, scope, toAll) {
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
  return dialog.returnValue === 'yes' ? { rate: (!rate.disabled && rate.valueAsNumber) || null } : undefined;
}

byId('confirm-form').onsubmit = (event) => {
  event.preventDefault();
  byId('confirm', HTMLDialogElement).close('yes');
};
byId('confirm-no').onclick = () => byId('confirm', HTMLDialogElement).close();
