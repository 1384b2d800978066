// One dead letter in full, and its editor.

import { audience } from './actions.js';
import { call, NoAnswer, visitor } from './api.js';
import { byId, debounced, make, tell } from './dom.js';
import { announce } from './notices.js';

export const drawer = byId('detail', HTMLDialogElement);
const editor = byId('editor', HTMLTextAreaElement);
const sendButton = byId('edit-send', HTMLButtonElement);
/** Edits that have not been sent, by their dead letter. They outlast the drawer.
 * @type {Map<string, string>} */
const drafts = new Map();
const FORMS = /** @type {Record<string, string>} */ ({ json: 'JSON', text: 'text', hex: 'binary' });

/** @param {string} className @param {string[][]} pairs */
const definitions = (className, pairs) =>
  make('dl', className, ...pairs.flatMap(([name, value]) => [make('dt', '', name), make('dd', '', value)]));

/** @param {string} title @param {unknown[]} entries @param {Node} content */
const section = (title, entries, content) => (entries.length ? [make('h3', '', title), content] : []);

/** @param {import('./api.js').Details} details @param {boolean} isCut */
function showDetails({ reason, facts, attempts, headers, form, payload }, isCut) {
  const lines = attempts.map((cells) => make('tr', '', ...cells.map((cell) => make('td', '', cell))));
  byId('detail-reason').textContent = reason;
  byId('detail-body').replaceChildren(
    definitions('', facts),
    make('h3', '', 'Payload ', make('span', 'tag', FORMS[form])),
    make('pre', 'payload', payload),
    ...(isCut ? [make('p', 'quiet', 'This is its first MiB. “ferrybus dlq show --raw” gives all of it.')] : []),
    ...section('Attempts', attempts, make('table', 'attempts', ...lines)),
    ...section('Headers', headers, definitions('headers', headers)),
  );
}

/** @param {string} diff */
function showDiff(diff) {
  const styles = /** @type {Record<string, string>} */ ({ '+': 'added', '-': 'removed', '@': 'quiet' });
  byId('diff').replaceChildren();
  for (const line of diff.trimEnd().split('\n')) byId('diff').append(make('div', styles[line[0]] ?? '', line));
}

/** @param {boolean} isEditing */
const setEditing = (isEditing) => drawer.classList.toggle('is-editing', isEditing);

/**
 * @param {{queue: string, id: string}} address
 * @param {string} original
 * @param {() => void} sent
 */
function prepareEditor(address, original, sent) {
  editor.value = original;
  const [untouched, name] = [editor.value, JSON.stringify(address)];
  editor.value = drafts.get(name) ?? untouched;
  /** @param {unknown} [problem] */
  const block = (problem) => {
    sendButton.disabled = true;
    showDiff('@ None yet');
    tell('edit-problem', problem);
  };
  const preview = debounced(async () => {
    const text = editor.value;
    if (text === untouched) return block();
    const answer = await call('edit', { ...address, text, send: false }).catch((/** @type {Error} */ error) => error);
    if (text !== editor.value) return;
    if (answer instanceof Error) return block(answer);
    tell('edit-problem');
    showDiff(answer.diff ?? '');
    sendButton.disabled = false;
  });
  block();
  if (drafts.has(name)) preview();
  editor.oninput = () => {
    if (editor.value === untouched) drafts.delete(name);
    else drafts.set(name, editor.value);
    // Nothing is sent whose diff has not been shown.
    sendButton.disabled = true;
    preview();
  };
  // A browser lets `cancel` be refused only once in a row, so the key itself is refused.
  drawer.onkeydown = (event) => {
    if (event.key !== 'Escape' || !drafts.has(name) || !drawer.classList.contains('is-editing')) return;
    event.preventDefault();
    byId('edit-unsent').hidden = false;
  };
  byId('edit-unsent').hidden = true;
  byId('edit-cancel').onclick = () => {
    drafts.delete(name);
    prepareEditor(address, original, sent);
    setEditing(false);
    byId('detail-edit').focus();
  };
  sendButton.onclick = async () => {
    sendButton.disabled = true;
    try {
      const { message_id } = await call('edit', { ...address, text: editor.value, send: true, visitor: visitor() });
      drafts.delete(name);
      announce(`Replayed with changes${message_id ? `, as message ${message_id}` : ''}.`);
      drawer.close();
    } catch (error) {
      const unknown = 'The console did not answer, so the edit may have been replayed. If so, sending it again is refused.';
      tell('edit-problem', error instanceof NoAnswer ? unknown : error);
      sendButton.disabled = false;
    }
    sent();
  };
}

/**
 * @param {import('./api.js').Row} row
 * @param {boolean} toAll
 * @param {(action: 'replay' | 'discard') => void} act
 * @param {() => void} changed
 */
export async function openDetail({ queue, id }, toAll, act, changed) {
  const { details, is_cut, editable } = await call('letter', { queue, id });
  // An answer that comes late must not replace what the operator is reading.
  if (drawer.open) return;
  byId('detail-replay').onclick = () => act('replay');
  byId('detail-discard').onclick = () => act('discard');
  const editButton = byId('detail-edit', HTMLButtonElement);
  byId('detail-title').textContent = queue;
  showDetails(details, is_cut);
  editButton.disabled = editable === null;
  editButton.title = editable === null ? 'This payload needs “ferrybus dlq edit --payload FILE”' : '';
  byId('edit-note').textContent = `${audience(toAll)} The message records who changed it, and gets a new id.`;
  prepareEditor({ queue, id }, editable ?? '', changed);
  setEditing(drafts.has(JSON.stringify({ queue, id })));
  drawer.showModal();
}

byId('detail-edit').onclick = () => {
  setEditing(true);
  editor.focus();
};
byId('detail-close').onclick = () => drawer.close();
editor.onkeydown = (/** @type {KeyboardEvent} */ event) => {
  if (event.key === 'Enter' && (event.ctrlKey || event.metaKey)) sendButton.click();
};
window.onbeforeunload = (event) => void (drafts.size && event.preventDefault());
