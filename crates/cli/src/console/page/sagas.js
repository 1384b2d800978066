// The page for sagas. Its address holds the view and the open instance, and can be shared.

import { call, NoAnswer, showStatus, visitor } from './api.js';
import { byId, clock, make, tell } from './dom.js';
import { announce, complain, reported } from './notices.js';
import './theme.js';

/** @typedef {import('./api.js').Saga} Saga */

/** @type {Record<string, [string, string]>} */
const VIEWS = {
  stuck: ['Stuck', 'Parked, repeating a command, or overdue'],
  parked: ['Parked', 'Waiting for an operator'],
  running: ['Running', 'Going forward'],
  compensating: ['Compensating', 'Undoing their steps'],
  completed: ['Completed', 'Every step is done'],
  aborted: ['Aborted', 'Every step is undone'],
  all: ['All', 'The oldest first'],
};
/** @type {Record<string, number>} */
const COLOURS = { sent: 0, 'sent again': 0, refused: 1, 'timed out': 1, done: 2, received: 2, completed: 2, cancelled: 3, compensating: 3, correcting: 3, parked: 4 };
const [drawer, confirmation, cancellation] = ['detail', 'confirm', 'cancel'].map((id) => byId(id, HTMLDialogElement));
const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const view = () => (Object.hasOwn(VIEWS, address().view) ? address().view : 'stuck');
/** @param {string} time */
const when = (time) => clock(Date.parse(time));
/** @param {Record<string, string>} parts */
const go = (parts) => void (location.hash = new URLSearchParams(parts).toString());
let [latestList, latestDetail, listed, drawn] = [0, 0, '', ''];

/** @param {Saga} instance */
function row({ saga, id, version, status, step, failures, is_overdue, updated }) {
  const tag = make('span', `tag ${status === 'parked' || is_overdue ? 'warning' : ''}`, is_overdue ? `${status}, overdue` : status);
  const line = make('tr', '', make('td', 'time', when(updated)), make('td', '', make('button', 'open', id)),
    make('td', 'name', `${saga} v${version}`), make('td', '', tag), make('td', 'name', step), make('td', 'key', String(failures)));
  line.onclick = () => go({ view: view(), saga, id });
  return line;
}

/** @param {Saga} [after] */
async function showList(after) {
  const [name, turn] = [view(), ++latestList];
  byId('views').replaceChildren(...Object.entries(VIEWS).map(([key, [label]]) =>
    Object.assign(make('button', 'queue', label), { ariaCurrent: String(key === name), onclick: () => go({ view: key }) })));
  const { rows, has_more } = await call('sagas', { view: name, after });
  if (turn !== latestList) return;
  listed = name;
  complain();
  tell('title', `${VIEWS[name][0]} sagas`);
  tell('summary', VIEWS[name][1]);
  byId('rows')[after ? 'append' : 'replaceChildren'](...rows.map(row));
  tell('empty', after || rows.length ? '' : 'There are none.');
  byId('pager').hidden = !has_more;
  byId('more').onclick = () => reported(() => showList(rows.at(-1)));
}

/**
 * @param {Promise<unknown>} change
 * @param {string} done
 * @param {string} success
 */
function reportOutcome(change, done, success) {
  const end = (/** @type {string} */ outcome, isFailure = false) => {
    confirmation.close();
    cancellation.close();
    announce(outcome, { isFailure });
    refresh();
  };
  change.then(
    () => end(success),
    (error) => end(error instanceof NoAnswer ? `The console did not answer, so the saga may have been ${done}. Its timeline tells.` : `Not ${done}: ${error.message}`, true),
  );
}

async function showDetail() {
  const [{ saga, id }, turn] = [address(), ++latestDetail];
  if (!saga || !id) return drawer.close();
  const shown = await call('saga', { saga, id });
  if (turn !== latestDetail) return;
  // Drawing it again would undo a selection of text, or change what a confirmation is about.
  if (drawer.open && (JSON.stringify(shown) === drawn || confirmation.open || cancellation.open)) return;
  if (drawer.open) reported(() => showList());
  drawn = JSON.stringify(shown);
  const overdue = shown.is_overdue ? '; no orchestrator of this version seems to be running' : '';
  const isResumed = shown.status === 'parked' && shown.due !== null;
  const facts = { Status: isResumed ? 'resumed or cancelled, and waiting for an orchestrator' : shown.status, Step: shown.step, Version: String(shown.version), Started: when(shown.started), Due: shown.due && when(shown.due) + overdue };
  tell('detail-title', `${saga} ${id}`);
  byId('facts').replaceChildren(...Object.entries(facts).flatMap(([name, value]) => (value ? [make('dt', '', name), make('dd', '', value)] : [])));
  byId('timeline').replaceChildren(...shown.history.map(({ time, step, what, detail }) =>
    make('li', '', make('span', 'quiet', when(time)), make('span', `dot colour-${COLOURS[what] ?? 5}`),
      make('span', '', make('b', '', step ? `${step}: ${what}` : what), ' ', make('span', 'quiet', detail)))));
  tell('data', shown.data);
  byId('resume').hidden = shown.status !== 'parked' || shown.due !== null;
  byId('confirm-form').onsubmit = (event) => {
    event.preventDefault();
    const asked = { saga, id, updated: shown.updated, verdict: byId('verdict', HTMLSelectElement).value, visitor: visitor() };
    reportOutcome(call('resume', asked), 'resumed', `Resumed ${saga} ${id}. An orchestrator moves it on from here.`);
  };
  byId('cancel-saga').hidden = shown.status !== 'running' && shown.status !== 'parked';
  byId('cancel-form').onsubmit = (event) => {
    event.preventDefault();
    reportOutcome(call('cancel-saga', { saga, id, visitor: visitor() }), 'cancelled', `Cancelled ${saga} ${id}. An orchestrator undoes its steps.`);
  };
  if (!drawer.open) drawer.showModal();
}

const refresh = () => reported(() => showList().then(showDetail));

// An orchestrator moves the open saga on by itself.
setInterval(() => drawer.open && !document.hidden && reported(showDetail), 1500);

window.onhashchange = () => (view() === listed ? reported(showDetail) : refresh());
drawer.onclose = () => go({ view: view() });
byId('refresh').onclick = byId('detail-refresh').onclick = refresh;
byId('detail-close').onclick = () => drawer.close();
byId('confirm-no').onclick = () => confirmation.close();
byId('cancel-no').onclick = () => cancellation.close();
byId('cancel-saga').onclick = () => cancellation.showModal();
byId('resume').onclick = () => {
  byId('confirm-form', HTMLFormElement).reset();
  confirmation.showModal();
};
byId('filters').onsubmit = (event) => {
  event.preventDefault();
  go({ view: view(), saga: byId('find-saga', HTMLInputElement).value, id: byId('find-id', HTMLInputElement).value });
};

reported(async () => {
  await showStatus();
  await refresh();
});
