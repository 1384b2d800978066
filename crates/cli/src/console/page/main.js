// The page for dead letters: it searches as the filters say, and acts on what it shows.

import { propose } from './actions.js';
import { call, showStatus, visitor } from './api.js';
import { drawer, openDetail } from './detail.js';
import { age, byId, keepingFocus, tell } from './dom.js';
import { address, fields, narrow, watchFilters } from './filters.js';
import { follow, showIfMissed, start } from './job.js';
import { clearSelection, isLocked, lock, move, selected, showList, toggle } from './list.js';
import { complain, reported } from './notices.js';
import { showOverview } from './overview.js';
import './theme.js';

/** @typedef {import('./api.js').Row} Row */
/** @typedef {import('./api.js').Job['action']} Action */

/** The pattern of each cause that has been shown, for a filter on one that matches nothing.
 * @type {Map<string, string>} */
const patterns = new Map();
/** What the operator sees, which is what an action applies to.
 * @type {{search: import('./api.js').Search, found: import('./api.js').Found} | undefined} */
let shown;
let latestSearch = 0;

/** @param {(string | null)[]} labels */
const reachesAll = (labels) =>
  Boolean(shown?.found.queues.some(({ label, replays_to_all }) => replays_to_all && (labels.includes(label) || labels.includes(null))));

function showAge() {
  const at = shown?.found.taken_at;
  if (!byId('refresh', HTMLButtonElement).disabled) byId('taken').textContent = at ? `Read ${age(at)} ago` : '';
}

/** @param {string} id */
const causeName = (id) => patterns.get(id) ?? id;

async function load(offset = shown?.found.offset ?? 0) {
  const { queue = null, order, ...query } = address();
  const [search, turn] = [{ queue, query, offset, oldest_first: order === 'oldest', now: Date.now() }, ++latestSearch];
  const found = await call('search', search).catch((/** @type {Error} */ error) => error);
  if (turn !== latestSearch) return;
  const isFailure = found instanceof Error;
  complain(isFailure && found);
  document.body.classList.toggle('is-stale', isFailure);
  shown = isFailure ? undefined : { search, found };
  for (const { id, pattern } of shown?.found.causes ?? []) patterns.set(id, pattern);
  tell('cause-filter', query.cause && `Cause: ${causeName(query.cause)} ✕`);
  if (isFailure) return tell('empty');
  keepingFocus(() => {
    showOverview(search, found, narrow);
    showList(search, found, open);
  });
  showAge();
}

/** Until the next search has answered, the list is not what the filters say, and nothing may act on it. */
function outdate() {
  [shown, latestSearch] = [undefined, latestSearch + 1];
  document.body.classList.add('is-stale');
}

function filtersChanged() {
  clearSelection();
  outdate();
  load(0);
}

async function refresh() {
  const button = byId('refresh', HTMLButtonElement);
  button.disabled = true;
  byId('taken').textContent = 'Reading…';
  try {
    await call('refresh');
  } finally {
    button.disabled = false;
    showAge();
  }
  clearSelection();
  await load();
}

/** @param {string} id */
async function followJob(id) {
  lock(true);
  await follow(id);
  // Rows that were ticked meanwhile may be gone.
  clearSelection();
  await load();
  lock(false);
}

/** @param {Action} action @param {Row[]} rows With none, all that match. */
async function act(action, rows) {
  if (!shown) return;
  if (isLocked) return complain('Nothing was changed: wait for the running action to end, or stop it.');
  const { search, found: { digest, count } } = shown;
  const target = rows.length ? { chosen: rows.map((row) => [row.queue, row.id]) } : { matching: { search, digest } };
  const toAll = reachesAll(rows.length ? rows.map((row) => row.queue) : [search.queue]);
  const scope = rows.length ? [...new Set(rows.map((row) => `selected in ${row.queue}`))] : describe(search);
  const agreed = await propose(action, rows.length || count, scope, toAll);
  if (!agreed) return;
  drawer.close();
  lock(true);
  const id = await start({ action, target, rate: agreed.rate, visitor: visitor() });
  // After a refusal too, since a ticked row may be gone.
  clearSelection();
  if (!id) return load().then(() => lock(false));
  await followJob(id);
}

/** @param {import('./api.js').Search} search */
function describe({ queue, query }) {
  const filters = Object.entries(query).map(([field, value]) => `${field}: ${field === 'cause' ? causeName(value) : value}`);
  return [queue ?? 'all queues', ...filters];
}

/** @param {Row} row */
function open(row) {
  const actOnIt = (/** @type {Action} */ action) => reported(() => act(action, [row]));
  reported(() => openDetail(row, reachesAll([row.queue]), actOnIt, () => (clearSelection(), load())));
}

/** @param {string} id */
const press = (id) => () => byId(id).checkVisibility() && byId(id).click();
/** @type {Record<string, () => unknown>} */
const LIST_KEYS = {
  '/': () => fields[0].focus(), j: () => move(1), k: () => move(-1), x: toggle,
  r: press('replay'), d: press('discard'), u: press('refresh'), '?': press('show-keys'),
};
/** @type {Record<string, () => unknown>} */
const DETAIL_KEYS = { r: press('detail-replay'), d: press('detail-discard'), e: press('detail-edit') };

document.onkeydown = (event) => {
  const field = event.target instanceof HTMLElement && event.target.closest('input:not([type=checkbox]), textarea, select');
  const dialogs = [...document.querySelectorAll('dialog[open]')];
  if (field instanceof HTMLElement && event.key === 'Enter' && !dialogs.length) return field.blur();
  const action = (dialogs.length ? dialogs.every((dialog) => dialog === drawer) ? DETAIL_KEYS : {} : LIST_KEYS)[event.key];
  if (field || !action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
};

// The queue goes too if it may be what the search failed on.
byId('clear').onclick = () => {
  const names = [...Object.keys(address()), ...fields.map((field) => field.name)].filter((name) => name !== 'order');
  narrow({ ...Object.fromEntries(names.map((name) => [name, ''])), queue: shown?.search.queue ?? '' });
};
byId('cause-filter').onclick = () => narrow({ cause: '' });
byId('order').onclick = () => narrow({ order: address().order === 'oldest' ? '' : 'oldest' });
byId('refresh').onclick = () => reported(refresh);
byId('replay').onclick = () => reported(() => act('replay', [...selected.values()]));
byId('discard').onclick = () => reported(() => act('discard', [...selected.values()]));
byId('previous').onclick = () => shown && load(shown.found.offset - shown.found.page_size);
byId('next').onclick = () => shown && load(shown.found.offset + shown.found.page_size);
byId('show-keys').onclick = () => byId('keys', HTMLDialogElement).showModal();
byId('keys-close').onclick = () => byId('keys', HTMLDialogElement).close();
setInterval(showAge, 10_000);

reported(async () => {
  const { broker, kinds, job } = await showStatus();
  tell('broker', broker);
  fields[1].append(...kinds.map((kind) => new Option(kind)));
  watchFilters(filtersChanged, outdate);
  if (job && !job.is_running) showIfMissed(job);
  await Promise.all([refresh(), job?.is_running && followJob(job.id)]);
});
