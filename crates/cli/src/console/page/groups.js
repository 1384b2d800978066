// The page for groups: each one's backlog, its age and its pause.

import { call, NoAnswer, showStatus, visitor } from './api.js';
import { age, byId, duration, keepingFocus, make, tell } from './dom.js';
import { announce, complain, reported } from './notices.js';
import './theme.js';

/** @typedef {import('./api.js').Group} Group */

const confirmation = byId('confirm', HTMLDialogElement);
let [latest, takenAt] = [0, 0];

/** @param {number | null} count */
const figure = (count) => count?.toLocaleString('en') ?? 'unknown';

/** A narrow page has no table head, and shows `title` beside the content.
 * @param {string} title
 * @param {...(Node | string)} content
 */
function cell(title, ...content) {
  const element = make('td', '', ...content);
  element.dataset.title = title;
  return element;
}

/** @param {Group} group */
function proposePause({ queue, paused }) {
  const [verb, name] = [paused ? 'Resume' : 'Pause', queue.split('/')[1]];
  tell('confirm-title', `${verb} the group ${name}?`);
  tell('confirm-text', `Every instance ${paused ? 'goes on' : 'stops starting handlers'} within about 5 s, on all of the group’s topics.`);
  tell('confirm-yes', verb);
  byId('confirm-form').onsubmit = async (event) => {
    event.preventDefault();
    confirmation.close();
    await call('pause', { queue, is_paused: !paused, visitor: visitor() }).then(
      () => announce(`${verb}d the group ${name}.`),
      (error) => announce(error instanceof NoAnswer ? 'The console did not answer. The table shows the state.' : error.message, { isFailure: true }),
    );
    refresh();
  };
  confirmation.showModal();
}

/** @param {Group} group */
function row(group) {
  const { queue, error, backlog, dead_letters, lost, oldest_age_secs, instances, paused } = group;
  const name = make('td', 'group', queue);
  if (error) return make('tr', '', name, Object.assign(make('td', 'failure', error), { colSpan: 6 }));
  const dead = Object.assign(make('a', '', figure(dead_letters)), { href: `./#${new URLSearchParams({ queue })}` });
  const state = paused ? make('span', 'tag warning', 'paused') : paused === null ? 'unknown' : 'not paused';
  const button = Object.assign(make('button', '', paused ? 'Resume' : 'Pause'), { disabled: paused === null, onclick: () => proposePause(group) });
  button.dataset.focus = queue;
  return make('tr', '', name,
    cell('Backlog', figure(backlog), ...(lost ? [' ', make('span', 'tag warning', `${figure(lost)} lost`)] : [])),
    cell('Oldest', oldest_age_secs !== null ? duration(oldest_age_secs) : backlog === 0 ? '–' : 'unknown'),
    cell('Instances', figure(instances)), cell('Dead letters', dead), cell('State', state), make('td', 'change', button));
}

const showAge = () => tell('taken', takenAt ? `Read ${age(takenAt)} ago` : ' ');

const refresh = () => reported(async () => {
  const [turn, asked] = [++latest, Date.now()];
  document.body.classList.add('is-stale');
  const groups = await call('groups').catch((error) => (tell('empty'), Promise.reject(error)));
  if (turn !== latest) return;
  document.body.classList.remove('is-stale');
  complain();
  keepingFocus(() => byId('groups').replaceChildren(...groups.map(row)));
  tell('empty', groups.length ? '' : 'There are no groups.');
  takenAt = asked;
  showAge();
});

byId('refresh').onclick = refresh;
byId('confirm-no').onclick = () => confirmation.close();
setInterval(showAge, 10_000);
reported(() => showStatus().then(refresh));
