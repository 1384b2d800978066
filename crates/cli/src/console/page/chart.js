// Failures over time, as bars stacked by cause.

import { clock, counted, make } from './dom.js';

/** @param {number[]} counts */
const sum = (counts) => counts.reduce((total, count) => total + count, 0);

/**
 * @param {import('./api.js').Chart} chart
 * @param {(filters: Record<string, string>) => void} narrow
 */
export function drawChart({ start, step, bars }, narrow) {
  const peak = Math.max(...bars.map(sum));
  const columns = bars.map((counts, place) => {
    const from = start + place * step;
    const parts = counts.flatMap((count, colour) => {
      const part = make('span', `colour-${colour}`);
      part.style.height = `${(100 * count) / peak}%`;
      return count ? [part] : [];
    });
    const column = make('button', 'column', ...parts);
    column.tabIndex = -1;
    column.title = column.ariaLabel = `${clock(from)}: ${counted(sum(counts), 'failure')}`;
    column.onclick = () => narrow({ since: new Date(from).toISOString(), until: new Date(from + step).toISOString() });
    return column;
  });
  const plot = make('div', 'plot', make('span', 'peak quiet', peak.toLocaleString('en')), ...columns);
  const ends = [start, start + bars.length * step].map(clock);
  // The chart is one tab stop, and the arrow keys move among the bars that have failures.
  const filled = columns.filter((column) => column.childElementCount > 0);
  Object.assign(filled[0], { tabIndex: 0 }).dataset.focus = 'chart';
  plot.onkeydown = (event) => {
    const from = filled.findIndex((column) => column === event.target);
    const to = filled[{ ArrowLeft: from - 1, ArrowRight: from + 1, Home: 0, End: filled.length - 1 }[event.key] ?? -1];
    if (!to) return;
    event.preventDefault();
    for (const column of filled) column.tabIndex = column === to ? 0 : -1;
    to.dataset.focus = 'chart';
    to.focus();
  };
  const readout = make('span', '');
  for (const column of columns) {
    column.onfocus = () => (readout.textContent = column.title);
    column.onblur = () => (readout.textContent = '');
  }
  plot.role = 'group';
  plot.ariaLabel = `Failures from ${ends.join(' to ')}, with a peak of ${peak}`;
  return [plot, make('div', 'axis quiet', ...ends.map((end) => make('span', '', end))), make('p', 'axis readout', readout)];
}
