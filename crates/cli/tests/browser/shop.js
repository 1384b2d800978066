// A broker with the dead letters of a shop, made through the command, and a console on it.

import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, readFileSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { promisify } from 'node:util';

const FERRYBUS = process.env.FERRYBUS ?? 'ferrybus';
export const HOSTILE = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>\u001b[2J';

/** The brokers that the console is tested on. One with no URL in FERRYBUS_TEST_URLS is skipped. */
export const BROKERS = Object.entries({ sqlite: undefined, rabbitmq: 'amqp://', kafka: 'kafka://' }).map(([name, scheme]) => {
  const url = scheme && process.env.FERRYBUS_TEST_URLS?.split(' ').find((url) => url.startsWith(scheme));
  return { name, url, skip: Boolean(scheme && !url) && `needs ${name}` };
});

export class Shop {
  folder = mkdtempSync(join(tmpdir(), 'ferrybus-'));
  consoles = [];

  /** With no URL, its broker is a SQLite file. */
  constructor(url) {
    const FERRYBUS_URL = url ? `${url}?namespace=b${crypto.randomUUID().slice(0, 8)}` : 'sqlite://ferrybus.db';
    this.options = { cwd: this.folder, env: { PATH: process.env.PATH, FERRYBUS_OPERATOR: 'on-call', FERRYBUS_URL } };
  }

  async execute(program, words, input) {
    const running = promisify(execFile)(program, words, { ...this.options, maxBuffer: Infinity });
    // It may fail before it has read everything.
    running.child.stdin.on('error', () => {}).end(input);
    return (await running).stdout;
  }

  run = (line, input = '') => this.execute(FERRYBUS, line.split(' '), input);

  /** Each failure has a `payload`, `key`, `type`, `kind`, `reason` and `minutesAgo`. */
  async bury(topic, group, failures) {
    const line = ({ payload, key, type, kind, reason, minutesAgo }, place) => {
      const attempts = kind === 'transient' || kind === 'timeout' ? 4 : 1;
      const at = (attempt) => new Date(Date.now() - minutesAgo * 60_000 - (2 ** attempts - 2 ** attempt) * 500).toISOString();
      const history = Array.from({ length: attempts }, (_, n) => ({ attempt: n + 1, failed_at: at(n + 1), duration_us: 1800 + place, kind, reason }));
      const headers = Object.entries({ ce_id: crypto.randomUUID(), ce_type: type, 'content-type': 'application/json' });
      const record = { topic, group, kind, reason, attempts, first_failed_at: at(1), last_failed_at: at(attempts), history };
      const message = { key, payload, headers: headers.map(([name, value]) => ({ name, value })) };
      return JSON.stringify({ format: 1, id: crypto.randomUUID(), ...record, ...message });
    };
    await this.run(`provision ${topic} --group ${group}`);
    await this.run(`dlq import ${topic} --group ${group}`, failures.map(line).join('\n'));
  }

  /** An outage of a bank, and a few lesser troubles. `outage` is how many the outage cost. */
  async stock(outage) {
    const orders = (count, kind, reason, minutesAgo, total = 20.34) =>
      Array.from({ length: count }, (_, n) => {
        const key = String(536365 + 7 * n);
        const payload = JSON.stringify({ order_id: key, customer: 17850 + (n % 90), total, lines: [{ sku: '85123A', quantity: 6 }] });
        return { payload, key, type: 'order.placed', kind, reason: reason(key, n), minutesAgo: minutesAgo(n / count) };
      });
    const burst = (share) => 95 - 14 * Math.log((share + 0.02) / (1.02 - share));
    await this.bury('orders', 'payment', [
      ...orders(outage, 'transient', (_, n) => `the bank at 10.0.3.${n % 4}:8443 answered 503 after ${900 + (n % 700)} ms`, burst),
      ...orders(outage / 10, 'permanent', (key) => `card declined for order ${key}`, (share) => 170 * (1 - share)),
      ...orders(3, 'undecodable', () => 'invalid type: string "20,34", expected a number at line 1 column 52', (share) => 3 - share, '20,34'),
    ]);
    await this.bury('orders', 'shipping', orders(outage / 5, 'timeout', () => 'no answer from the carrier within 30s', (share) => 60 - 55 * share));
    await this.run('provision mail --group sender');
    return this;
  }

  /** A database with a parked saga. */
  async park() {
    await this.run('migrate --database sqlite://app.db');
    await this.sql(readFileSync(new URL('../cli/parked.sql', import.meta.url)));
  }

  sql = (text) => this.execute('python3', ['-c', 'import sqlite3, sys; sqlite3.connect("app.db").executescript(sys.stdin.read())'], text);
  lines = async (line) => (await this.run(line)).split('\n').slice(0, -1);
  count = async (group) => (await this.lines(`dlq list orders --group ${group} --json`)).length;
  consume = (group) => this.lines(`consume orders --group ${group} --idle-exit ${this.options.env.FERRYBUS_URL.startsWith('sqlite') ? '200ms' : '2s'}`);
  audit = () => readFileSync(join(this.folder, 'ferrybus-audit.jsonl'), 'utf8').trim().split('\n').map((line) => JSON.parse(line));

  /** Returns the console's address. */
  async serve(...flags) {
    const child = spawn(FERRYBUS, ['console', ...(flags.includes('--listen') ? [] : ['--listen', '127.0.0.1:0']), ...flags], { ...this.options, stdio: ['ignore', 'pipe', 'inherit'] });
    this.consoles.push(child);
    return (await once(createInterface(child.stdout), 'line', { signal: AbortSignal.timeout(30_000) }))[0];
  }

  async stopConsoles(signal = 'SIGTERM') {
    await Promise.all(this.consoles.splice(0).map((child) => (child.kill(signal), once(child, 'exit'))));
  }

  async close() {
    await this.stopConsoles();
    rmSync(this.folder, { recursive: true });
  }
}
