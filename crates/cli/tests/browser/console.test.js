// Who may use the console, what it makes of other people's text, and its page for sagas.

import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { createServer, request } from 'node:http';
import { test } from 'node:test';

import { HOSTILE } from './shop.js';
import { browser, matching, shows, visit } from './visit.js';

async function ask(address, path, headers, body = {}) {
  const asking = request(new URL(path, address), { method: 'POST', headers: { 'content-type': 'application/json', ...headers } });
  const [answer] = await once(asking.end(JSON.stringify(body)), 'response');
  return answer.resume().statusCode;
}

test('no content runs as markup', async (t) => {
  const { shop, page } = await visit(t);
  await shop.bury('mail', 'sender', [{ payload: HOSTILE, key: HOSTILE, type: HOSTILE, kind: 'panic', reason: HOSTILE, minutesAgo: 0 }]);
  await matching(page, '13[34]');
  await page.click('#refresh');
  await page.click('#rows button:has-text("<img src=x")');
  await shows(page, '#detail .payload', '</script>\\u{1b}[2J');
  assert.deepEqual(await page.evaluate(() => [window.hacked, document.images.length, document.scripts.length]), [undefined, 1, 1]);
});

test('a read-only console refuses every change', async (t) => {
  const { shop, page, address } = await visit(t, { flags: ['--read-only'] });
  await matching(page, 133);
  assert.ok(await page.isHidden('#replay'));
  const { id } = JSON.parse((await shop.lines('dlq list orders --group payment --json'))[0]);
  assert.equal(await ask(address, 'internal/start', {}, { action: 'discard', target: { chosen: [['orders/payment', id]] } }), 403);
  assert.equal(await ask(address, 'internal/edit', {}, { queue: 'orders/payment', id, text: '{}', send: true }), 403);
  assert.equal(await ask(address, 'internal/pause', {}, { queue: 'orders/payment', is_paused: true }), 403);
  assert.equal(await shop.count('payment'), 113);
});

test('other sites and unknown hosts are refused', async (t) => {
  const { address } = await visit(t);
  const status = (headers) => ask(address, 'internal/status', headers);
  assert.equal(await status({}), 200);
  for (const headers of [{ host: 'other.example' }, { origin: 'http://other.example' }, { origin: 'null' }, { 'sec-fetch-site': 'same-site' }]) {
    assert.equal(await status(headers), 403, JSON.stringify(headers));
  }
  const form = `<form method="post" action="${address}internal/stop"><button>Go</button></form>`;
  const site = createServer((_, answer) => answer.setHeader('content-type', 'text/html').end(form)).listen(0, '127.0.0.1');
  const [page] = await Promise.all([browser.newPage(), once(site, 'listening')]);
  t.after(() => page.close().then(() => site.close()));
  await page.goto(`http://127.0.0.1:${site.address().port}/`);
  await page.click('button');
  await shows(page, 'body', 'requests from other sites are refused');
});

test('a token is needed beyond loopback, and then by every visitor', async (t) => {
  const token = 'a-secret-of-some-length';
  const { shop, page, address } = await visit(t, { flags: ['--token', token, '--allow-host', 'ops.example'] });
  await assert.rejects(shop.run('console --listen 192.0.2.1:7878'), /needs --token/);
  assert.equal(await ask(address, 'internal/search', {}), 401);
  assert.equal(await ask(address, 'internal/search', { host: 'ops.example', authorization: `Bearer ${token}` }, { now: 0 }), 200);
  await page.fill('#visitor', 'night shift');
  await page.fill('#token', 'wrong');
  await page.keyboard.press('Enter');
  await shows(page, '#wrong-token', 'wrong');
  await page.fill('#token', token);
  await page.keyboard.press('Enter');
  await matching(page, 133);
  await page.click('#discard');
  await page.click('#confirm-yes');
  await shows(page, '#empty', 'There are no dead letters');
  assert.equal(shop.audit().at(-1).operator, 'night shift, at the console of on-call');
});

test('a stuck saga shows its timeline as text, and is resumed', async (t) => {
  const { shop, page } = await visit(t);
  assert.equal(await page.isVisible('text=Sagas'), false);
  await shop.park();
  const readOnly = await shop.serve('--database', 'sqlite://app.db', '--read-only');
  const resumption = { saga: 'trip', id: '<b>parked</b>', updated: '', verdict: 'done' };
  assert.equal(await ask(readOnly, 'internal/resume', {}, resumption), 403);
  const [address, sagas] = [await shop.serve('--database', 'sqlite://app.db'), await browser.newPage()];
  t.after(() => sagas.close());
  assert.equal(await ask(address, 'internal/resume', {}, resumption), 422);
  await sagas.goto(address);
  await sagas.click('text=Sagas');
  await shows(sagas, '#title', 'Stuck sagas');
  assert.deepEqual(await sagas.locator('#rows .open').allTextContents(), ['<b>parked</b>']);
  await sagas.click('#rows .open');
  await shows(sagas, '#timeline', '<script>window.hacked=1</script>');
  await shows(sagas, '#data', '12345678901234567890123');
  await sagas.click('#resume');
  await sagas.selectOption('#verdict', 'done');
  await sagas.click('#confirm-yes');
  await shows(sagas, '#timeline', 'as done, by the console of on-call');
  assert.equal(await sagas.isVisible('#resume'), false);
  await shows(sagas, '#detail #job-text', 'Resumed trip <b>parked</b>');
  await shows(sagas, '#facts', 'waiting for an orchestrator');
  // This stands for the orchestrator, and the open drawer must follow.
  await shop.sql("UPDATE ferrybus_sagas SET status = 'aborted', due_at = NULL WHERE uid = 'u1'");
  await shows(sagas, '#facts', 'aborted');
  await sagas.click('#detail-close');
  await sagas.click('text=Completed');
  await shows(sagas, '#rows', 'fine');
  assert.equal(await sagas.evaluate('window.hacked'), undefined);
});

test('a running saga is cancelled, unless it has reached its pivot', async (t) => {
  const { shop } = await visit(t);
  await shop.park();
  await shop.sql(readFileSync(new URL('../cli/running.sql', import.meta.url), 'utf8'));
  const readOnly = await shop.serve('--database', 'sqlite://app.db', '--read-only');
  assert.equal(await ask(readOnly, 'internal/cancel-saga', {}, { saga: 'trip', id: 'early' }), 403);
  const [address, sagas] = [await shop.serve('--database', 'sqlite://app.db'), await browser.newPage()];
  t.after(() => sagas.close());
  await sagas.goto(address);
  await sagas.click('text=Sagas');
  await sagas.click('#views >> text=Running');
  for (const [id, outcome] of [['paying', 'Not cancelled: it is too late'], ['early', 'Cancelled trip early']]) {
    await sagas.click(`#rows .open >> text=${id}`);
    await shows(sagas, '#detail-title', id);
    await sagas.click('#cancel-saga');
    await sagas.click('#cancel-yes');
    await shows(sagas, '#detail', outcome);
    if (id === 'early') await shows(sagas, '#timeline', 'by the console of on-call');
    await sagas.click('#detail-close');
  }
});
