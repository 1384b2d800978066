// Errors and outcomes. They stay in view, wherever the page is scrolled and whatever dialog is open.

import { byId, tell } from './dom.js';

const notices = byId('notices');

// A modal dialog covers everything outside it, so the notices move into the topmost one.
new MutationObserver(() => {
  const home = [...document.querySelectorAll('dialog[open]')].at(-1) ?? document.body;
  if (notices.parentElement !== home) home.append(notices);
}).observe(document.body, { subtree: true, attributeFilter: ['open'] });

/** With no argument, it takes the last one away.
 * @param {unknown} [problem]
 */
export function complain(problem) {
  tell('problem', problem);
  byId('problem-box').hidden = !problem;
}

/** @param {() => Promise<unknown>} work */
export const reported = (work) => work().catch(complain);

/** Shows an outcome, or with `progress` how far a running job is.
 * @param {string} text
 * @param {{isFailure?: boolean, progress?: {max: number, value: number}}} [options]
 */
export function announce(text, { isFailure = false, progress } = {}) {
  byId('job').hidden = false;
  byId('job').classList.toggle('danger', isFailure);
  byId('job-text').textContent = text;
  byId('job-bar').hidden = byId('job-stop').hidden = !progress;
  byId('job-close').hidden = Boolean(progress);
  Object.assign(byId('job-bar'), progress);
}

byId('problem-close').onclick = () => complain();
byId('job-close').onclick = () => (byId('job').hidden = true);
