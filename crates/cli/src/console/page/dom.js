// Builds the page from nodes and text alone, so that no content becomes markup.

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [type]
 * @returns {T}
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof (type ?? HTMLElement))) throw new Error(`the page lacks #${id}`);
  return /** @type {T} */ (found);
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

/** Shows an error or a text in an element, or hides it if there is none.
 * @param {string} id
 * @param {unknown} [content]
 */
export function tell(id, content) {
  byId(id).textContent = content instanceof Error ? content.message : String(content ?? '');
  byId(id).hidden = !content;
}

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString('en')} ${noun}${count === 1 ? '' : 's'}`;

/** @param {number} millis */
export const clock = (millis) =>
  new Date(millis).toLocaleString(undefined, { timeZone: 'UTC', month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit', second: '2-digit', hourCycle: 'h23' });

/** @param {number} millis */
export const age = (millis) => duration(Math.max(0, (Date.now() - millis) / 1000));

/** @param {number} millis */
export const pause = (millis) => new Promise((resolve) => setTimeout(resolve, millis));

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172_800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86_400)} d`;
}

/** Runs `work` once calls have paused.
 * @param {() => void} work
 */
export function debounced(work) {
  let timer = 0;
  const cancel = () => clearTimeout(timer);
  return Object.assign(() => (cancel(), void (timer = setTimeout(work, 180))), { cancel });
}

/** Replaces part of the page, and keeps the focus on the control with the same `data-focus`.
 * @param {() => void} redraw
 */
export function keepingFocus(redraw) {
  const focused = document.activeElement instanceof HTMLElement && document.activeElement.dataset.focus;
  redraw();
  if (focused) /** @type {HTMLElement | null} */ (document.querySelector(`[data-focus="${CSS.escape(focused)}"]`))?.focus();
}
