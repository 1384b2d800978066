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
    const column = make('div', 'column', ...parts);
    column.title = `${clock(from)}: ${counted(sum(counts), 'failure')}`;
    column.onclick = () => narrow({ since: new Date(from).toISOString(), until: new Date(from + step).toISOString() });
    return column;
  });
  const plot = make('div', 'plot', make('span', 'peak quiet', peak.toLocaleString('en')), ...columns);
  const ends = [start, start + bars.length * step].map(clock);
  plot.role = 'img';
  plot.ariaLabel = `Failures from ${ends.join(' to ')}, with a peak of ${peak}`;
  return [plot, make('div', 'axis quiet', ...ends.map((end) => make('span', '', end)))];
}
