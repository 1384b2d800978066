import { byId } from './dom.js';

/**
 * @typedef {{id: string, started_at: number, action: 'replay' | 'discard', total: number, done: number, is_running: boolean,
 *   is_stopping: boolean, errors: string[]}} Job
 * @typedef {{broker: string, read_only: boolean, kinds: string[], job: Job | null, has_sagas: boolean,
 *   has_groups: boolean}} Status
 * @typedef {{label: string, error: string | null, count: number, oldest: number | null, partial: string | null,
 *   retention: string | null, replays_to_all: boolean}} Queue
 * @typedef {{id: string, kind: string, pattern: string, count: number, colour: number, began: number | null}} Cause
 * @typedef {{start: number, step: number, bars: number[][]}} Chart
 * @typedef {{queue: string, id: string, failed_at: number | null, colour: number, kind: string, attempts: number,
 *   type: string | null, key: string | null, reason: string}} Row
 * @typedef {{queue: string | null, query: Record<string, string>, offset: number, oldest_first: boolean,
 *   now: number}} Search
 * @typedef {{digest: string, taken_at: number | null, queues: Queue[], count: number, oldest: number | null,
 *   newest: number | null, cause_count: number, causes: Cause[], chart: Chart | null, offset: number,
 *   page_size: number, rows: Row[]}} Found
 * @typedef {{reason: string, facts: string[][], attempts: string[][], headers: string[][], form: string,
 *   payload: string}} Details
 * @typedef {{saga: string, id: string, version: number, status: string, step: string, failures: number,
 *   is_overdue: boolean, started: string, updated: string, due: string | null}} Saga
 * @typedef {{time: string, step: string, what: string, detail: string}} Entry
 * @typedef {{queue: string, error?: string, backlog: number | null, dead_letters: number | null, lost?: number,
 *   oldest_age_secs: number | null, instances: number | null, paused: boolean | null}} Group
 * @typedef {{status: Status, groups: Group[], pause: null, refresh: null, search: Found, start: null, stop: null,
 *   letter: {details: Details, is_cut: boolean, editable: string | null},
 *   sagas: {rows: Saga[], has_more: boolean}, saga: Saga & {history: Entry[], data: string}, resume: null, 'cancel-saga': null,
 *   edit: {diff?: string, message_id?: string | null}}} Answers
 */

/** The request may have been carried out or not. */
export class NoAnswer extends Error {
  constructor() {
    super('The console does not answer. Is it still running?');
  }
}

export const visitor = () => sessionStorage.getItem('visitor');

/** @returns {Promise<void>} */
function signIn() {
  const dialog = byId('sign-in', HTMLDialogElement);
  byId('wrong-token').hidden = !sessionStorage.getItem('token');
  dialog.oncancel = (event) => event.preventDefault();
  dialog.showModal();
  return new Promise((resolve) => {
    const submit = (/** @type {Event} */ event) => {
      event.preventDefault();
      for (const name of ['visitor', 'token']) sessionStorage.setItem(name, byId(name, HTMLInputElement).value);
      dialog.close();
      resolve();
    };
    byId('sign-in-form').addEventListener('submit', submit, { once: true });
  });
}

/**
 * @template {keyof Answers} K
 * @param {K} name
 * @param {object} [body]
 * @returns {Promise<Answers[K]>}
 */
export async function call(name, body = {}) {
  const token = sessionStorage.getItem('token');
  const headers = { 'content-type': 'application/json', ...(token && { authorization: `Bearer ${token}` }) };
  const lost = () => Promise.reject(new NoAnswer());
  // A poll that hangs would freeze the progress, and any other call may rightly take long.
  const signal = name === 'status' ? AbortSignal.timeout(5000) : undefined;
  const answer = await fetch(`internal/${name}`, { method: 'POST', headers, body: JSON.stringify(body), signal }).catch(lost);
  if (answer.status === 401) return signIn().then(() => call(name, body));
  // The console refuses with 4xx. Anything above is from a proxy, which cannot know what happened.
  if (answer.status >= 500) return lost();
  if (!answer.ok) throw new Error(await answer.text());
  return answer.json().catch(lost);
}

/** Shows what every page has of the console's settings. */
export async function showStatus() {
  const status = await call('status');
  byId('to-groups').hidden = !status.has_groups;
  byId('to-sagas').hidden = !status.has_sagas;
  byId('read-only').hidden = !status.read_only;
  document.body.classList.toggle('is-read-only', status.read_only);
  return status;
}
