// Keeps the address and the filter form in step. The address can be shared.

import { byId, debounced } from './dom.js';

export const fields = /** @type {HTMLInputElement[]} */ ([...byId('filters').querySelectorAll('[name]')]);
export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
/** @type {() => void} */
let onChange = () => {};
/** The field that is being typed in. All its keys make one history entry.
 * @type {EventTarget | null} */
let typingIn = null;
let hasEntry = false;

/** @param {Record<string, string>} filters @param {boolean} replaces */
function go(filters, replaces) {
  const entries = Object.entries({ ...address(), ...filters }).filter(([, value]) => value);
  const hash = new URLSearchParams(entries).toString();
  const isNew = hash !== new URLSearchParams(address()).toString();
  if (isNew) history[replaces ? 'replaceState' : 'pushState'](null, '', `#${hash}`);
  return isNew;
}

const typedValues = () => Object.fromEntries(fields.map((field) => [field.name, field.value]));
const typed = debounced(() => {
  hasEntry = go(typedValues(), hasEntry) || hasEntry;
  onChange();
});

function followAddress() {
  typed.cancel();
  typingIn = null;
  for (const field of fields) field.value = address()[field.name] ?? '';
  onChange();
}

/** An empty value removes a filter.
 * @param {Record<string, string>} filters
 */
export function narrow(filters) {
  go({ ...typedValues(), ...filters }, false);
  followAddress();
}

/**
 * @param {() => void} changed Called when the address has changed.
 * @param {() => void} typing Called at each key, before the address follows.
 */
export function watchFilters(changed, typing) {
  for (const field of fields) field.value = address()[field.name] ?? '';
  onChange = changed;
  window.onhashchange = followAddress;
  byId('filters').oninput = ({ target }) => {
    hasEntry &&= target === typingIn;
    typingIn = target;
    typing();
    typed();
  };
  byId('filters').addEventListener('focusout', () => (typingIn = null));
}
