// What the page says stays true through lost answers, restarts, colleagues and the Back button.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { matching, shows, visit } from './visit.js';

async function replaySlowly(page, queue, count) {
  await page.click(`.queue:has-text("${queue}")`);
  await matching(page, count);
  await page.click('#replay');
  await page.fill('#rate', '4');
  await page.click('#confirm-yes');
  await shows(page, '#job-text', /Replaying: [1-9]/);
}

/** Whether a click on its middle would reach it. */
const isInView = (page, selector) =>
  page.locator(selector).first().evaluate((element) => {
    const { x, y, width, height } = element.getBoundingClientRect();
    return x >= 0 && x + width <= innerWidth && element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
  });

describe('the page', { concurrency: 3 }, () => {
  test('reads the dead letters again after the console has restarted', async (t) => {
    const { shop, page, address } = await visit(t);
    await page.fill('[name=contains]', 'declined');
    await matching(page, 10);
    await shop.stopConsoles();
    await shop.serve('--listen', new URL(address).host);
    await page.click('#clear');
    await matching(page, 133);
  });

  test('makes one history entry for what is typed, and Back empties the box', async (t) => {
    const { page } = await visit(t);
    await matching(page, 133);
    const entries = () => page.evaluate('history.length');
    const before = await entries();
    await page.focus('[name=contains]');
    for (const [place, key] of [...'card'].entries()) {
      await page.keyboard.type(key);
      await page.waitForURL(new RegExp(`contains=${'card'.slice(0, place + 1)}$`));
    }
    await matching(page, 10);
    assert.equal(await entries(), before + 1);
    await page.goBack();
    await matching(page, 133);
    assert.equal(await page.inputValue('[name=contains]'), '');
  });

  test('shows a filter on a cause that matches nothing', async (t) => {
    const { page } = await visit(t);
    await page.click('.cause:has-text("card declined")');
    await matching(page, 10);
    await page.fill('[name=contains]', 'carrier');
    await matching(page, 0);
    await page.click('#cause-filter:has-text("card declined")');
    await matching(page, 20);
  });

  test('shows an error in view, when scrolled and over the drawer', async (t) => {
    const { page } = await visit(t);
    await matching(page, 133);
    await page.route('**/internal/letter', (route) => route.abort(), { times: 1 });
    await page.locator('#rows button').last().click();
    await shows(page, '#problem', 'does not answer');
    assert.ok(await isInView(page, '#problem'));
    await page.locator('#rows button').last().click();
    await page.locator('#detail[open]').waitFor();
    assert.ok(await isInView(page, '#problem'));
    await page.click('#problem-close');
  });

  test('follows a job through a lost poll, and offers no other action meanwhile', async (t) => {
    const { page } = await visit(t);
    await page.click('.queue:has-text("orders/shipping")');
    await matching(page, 20);
    await page.click('#tick-all');
    await page.click('#replay:has-text("selected")');
    await page.fill('#rate', '4');
    await page.click('#confirm-yes');
    await shows(page, '#job-text', /Replaying: [1-9]/);
    assert.deepEqual([await page.isDisabled('#discard'), await page.locator('#rows :checked').count()], [true, 0]);
    assert.doesNotMatch(await page.textContent('#discard'), /selected/);
    await page.route('**/internal/status', (route) => route.abort(), { times: 1 });
    await shows(page, '#job-text', 'does not answer');
    await shows(page, '#job-text', 'Replayed 20 dead letters.');
    await matching(page, 0);
  });

  test('refuses an action from the drawer during a job, in view', async (t) => {
    const { page } = await visit(t);
    await matching(page, 133);
    await page.click('#replay');
    await page.fill('#rate', '1');
    await page.click('#confirm-yes');
    await shows(page, '#job-text', 'Replaying');
    await page.locator('#rows button').first().click();
    await page.click('#detail-discard');
    await shows(page, '#problem', 'wait for the running action');
    assert.ok(await isInView(page, '#problem'));
    assert.ok(await page.isDisabled('#discard'));
  });

  test('does not say that a cause began where a filter begins', async (t) => {
    const { page } = await visit(t);
    await page.fill('[name=contains]', 'declined');
    await shows(page, '.cause:has-text("card declined")', 'first match');
  });

  test('reports a discard whose answer was lost', async (t) => {
    const { shop, page } = await visit(t);
    await matching(page, 133);
    await page.route('**/internal/start', (route) => route.fetch().then(() => route.abort()));
    await page.click('#discard');
    await page.click('#confirm-yes');
    await shows(page, '#job-text', 'Discarded 133 dead letters.');
    assert.equal(await shop.count('payment'), 0);
  });

  test('admits that it does not know how a job ended when the console was killed', async (t) => {
    const { shop, page, address } = await visit(t);
    await replaySlowly(page, 'orders/payment', 113);
    await shop.stopConsoles('SIGKILL');
    await shop.serve('--listen', new URL(address).host);
    await shows(page, '#job-text', 'outcome is unknown');
    await matching(page, await shop.count('payment'));
  });

  test('shows a job that failed while it was closed, once', async (t) => {
    const { shop, page, address, context } = await visit(t);
    await replaySlowly(page, 'orders/payment', 113);
    await page.close();
    await shop.run('dlq discard orders --group payment --all --yes').catch((error) => assert.match(error.stderr, /someone else/));
    const job = async () => (await (await context.request.post(`${address}internal/status`)).json()).job;
    while ((await job()).is_running) await new Promise((resolve) => setTimeout(resolve, 100));
    const again = await context.newPage();
    await again.goto(address);
    await shows(again, '#job-text', /Replay failed in part. Replayed \d+ of 113/);
    await again.reload();
    await matching(again, 20);
    assert.ok(await again.isHidden('#job'));
  });

  test('acts after a colleague has opened it, and refuses only if the list has changed', async (t) => {
    const { shop, page, address, context } = await visit(t);
    const colleagueLooks = async (count) => {
      const theirs = await context.newPage();
      await theirs.goto(address);
      await matching(theirs, count);
    };
    await page.click('.cause:has-text("card declined")');
    await matching(page, 10);
    await page.click('#discard');
    await colleagueLooks(133);
    await page.click('#confirm-yes');
    await shows(page, '#job-text', 'Discarded 10 dead letters.');

    await page.click('#clear');
    await matching(page, 123);
    await page.click('#discard');
    await shop.run('dlq discard orders --group payment --kind undecodable --yes');
    const newer = { payload: '{}', key: 'k', type: 't', kind: 'panic', reason: 'new', minutesAgo: 0 };
    await shop.bury('orders', 'payment', [newer, newer, newer]);
    await colleagueLooks(123);
    await page.click('#confirm-yes');
    await shows(page, '#job-text', 'Nothing was changed: the list has changed');
    assert.equal(await shop.count('payment'), 103);
  });

  test('says when a cause began, sorts oldest first, and has a chart for the keyboard', async (t) => {
    const { page } = await visit(t);
    await shows(page, '.cause:has-text("card declined")', /began .* UTC, 3 h ago/);
    await shows(page, '#rows tr:first-child', 'invalid type');
    await page.click('#order');
    await shows(page, '#rows tr:first-child', 'card declined');
    await shows(page, '#range', 'oldest first');
    await page.focus('#clear');
    for (const key of ['Tab', 'ArrowRight', 'End']) await page.keyboard.press(key);
    const [, count] = (await page.textContent('.readout')).match(/: (\d+) failures?$/);
    await page.keyboard.press('Enter');
    await matching(page, count);
    await shows(page, '#rows tr:last-child', 'invalid type');
  });

  test('finds text that was copied from the drawer', async (t) => {
    const { page } = await visit(t);
    await page.click('#rows button:has-text("invalid type")');
    await shows(page, '#detail .payload', '20,34');
    const [payload, id] = [await page.textContent('#detail .payload'), await page.textContent('#detail dd')];
    await page.click('#detail-close');
    for (const [text, count] of [[payload, 1], ['"total": "20,34"', 3], [id, 1], [id.slice(0, 8), 0]]) {
      await page.fill('[name=contains]', '');
      await matching(page, 133);
      await page.keyboard.insertText(text);
      await matching(page, count);
    }
  });

  test('keeps an unsent edit, however often Esc is pressed', async (t) => {
    const { page } = await visit(t);
    await page.click('#rows button');
    await page.click('#detail-edit');
    await page.fill('#editor', '{"mine":1}');
    for (let presses = 0; presses < 4; presses++) await page.keyboard.press('Escape');
    await shows(page, '#edit-unsent', 'has not been sent');
    assert.equal(await page.inputValue('#editor'), '{"mine":1}');
    await page.click('#edit-cancel');
    await page.keyboard.press('Escape');
    await page.locator('#detail').waitFor({ state: 'hidden' });
  });

  test('can be read and used at 390 px', async (t) => {
    const { page, address } = await visit(t);
    await page.setViewportSize({ width: 390, height: 800 });
    await matching(page, 133);
    const clipped = (selector) => page.locator(selector).evaluateAll((all) => all.filter((it) => it.scrollWidth > it.clientWidth).length);
    const check = async (...buttons) => {
      for (const button of buttons) {
        await page.locator(button).first().evaluate((it) => it.scrollIntoView({ block: 'center', inline: 'start' }));
        assert.ok(await isInView(page, button), button);
      }
      assert.equal(await clipped('html, main, .bar, .why, .open, .cause .label'), 0);
    };
    await check('#refresh', '#replay', '#discard', '#next');
    assert.ok((await page.locator('#rows .why').first().boundingBox()).width > 300);
    await page.click('#rows button');
    await page.locator('#detail[open]').waitFor();
    await check('#detail-replay', '#detail-discard', '#detail-close');
    await page.goto(`${address}groups`);
    await check('#groups button');
  });
});
