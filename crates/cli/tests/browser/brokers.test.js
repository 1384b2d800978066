// What the console does to a broker, on each of several.

import assert from 'node:assert/strict';
import { describe, test } from 'node:test';

import { BROKERS } from './shop.js';
import { matching, shows, visit } from './visit.js';

for (const { name, url, skip } of BROKERS) {
  describe(`on ${name}`, { skip, concurrency: 3 }, () => {
    test('a cause is found, and replayed to its group alone', async (t) => {
      const { shop, page } = await visit(t, { url });
      await matching(page, 133);
      assert.deepEqual(await page.locator('#causes b').allTextContents(), ['100', '20', '10', '3']);
      await page.click('#next');
      await shows(page, '#range', '51 to 100');
      await page.fill('[name=since]', 'yesterday');
      await shows(page, '#problem', '"yesterday" is not a time');
      await page.fill('[name=since]', '1d');
      await page.fill('[name=contains]', 'no such text');
      await shows(page, '#empty', 'No dead letter matches');
      await page.click('#clear');
      await page.click('.queue:has-text("orders/payment")');
      await page.click('.cause:has-text("the bank at # answered # after # ms")');
      await matching(page, 100);
      await page.reload();
      await matching(page, 100);

      await page.click('#replay');
      await shows(page, '#confirm-title', 'Replay 100 dead letters?');
      await page.click('#confirm-yes');
      await shows(page, '#job-text', 'Replayed 100 dead letters.');
      await matching(page, 0);
      assert.deepEqual([(await shop.consume('payment')).length, (await shop.consume('shipping')).length, await shop.count('payment')], [100, 0, 13]);
    });

    test('a payload is edited and replayed with the keyboard alone', async (t) => {
      const { shop, page } = await visit(t, { url });
      await matching(page, 133);
      await page.keyboard.type('/20,34\n');
      await matching(page, 3);
      await page.keyboard.type('j\n');
      await shows(page, '#detail .payload', '"total": "20,34"');
      await page.keyboard.press('e');
      const shown = await page.inputValue('#editor');
      const retype = (text) => page.keyboard.press('Control+a').then(() => page.keyboard.insertText(text));
      await retype(shown.replace('"20,34"', '20,34'));
      await shows(page, '#edit-problem', 'not valid JSON');
      assert.ok(await page.isDisabled('#edit-send'));
      await retype(shown.replace('"20,34"', '20.30'));
      await shows(page, '#diff .added', '"total": 20.30');
      await page.keyboard.press('Control+Enter');
      await shows(page, '#job-text', 'Replayed with changes');
      await matching(page, 2);

      const { original, operator } = shop.audit().findLast((record) => record.stage === 'begun');
      assert.deepEqual(await shop.consume('payment'), [original.payload.replace('"20,34"', '20.30')]);
      assert.equal(operator, 'the console of on-call');
    });

    test('a selection is discarded, and a slow replay is stopped', async (t) => {
      const { shop, page } = await visit(t, { url });
      await page.click('.queue:has-text("orders/shipping")');
      await matching(page, 20);
      await page.keyboard.type('jxjxd');
      await shows(page, '#confirm-title', 'Discard 2 dead letters?');
      await page.keyboard.press('Enter');
      assert.equal(await shop.count('shipping'), 20);
      await page.click('#discard');
      await page.click('#confirm-yes');
      await matching(page, 18);

      await page.click('#replay');
      await page.fill('#rate', '1');
      await page.click('#confirm-yes');
      await shows(page, '#job-text', /Replaying: [1-9] of 18/);
      await page.click('#job-stop');
      await shows(page, '#job-text', 'Stopped.');
      assert.ok(await shop.count('shipping') > 0);
      assert.equal(await shop.count('shipping') + (await shop.consume('shipping')).length, 18);
    });

    test('an operator who comes second is told so', async (t) => {
      const { shop, page } = await visit(t, { url });
      await page.click('.cause:has-text("invalid type")');
      await matching(page, 3);
      await page.click('#rows button');
      await page.click('#detail-edit');
      await page.fill('#editor', '{}');
      await shop.run('dlq discard orders --group payment --kind undecodable --yes');
      await page.click('#edit-send');
      await shows(page, '#edit-problem', 'someone else took');
      assert.deepEqual(await shop.consume('payment'), []);
    });

    test('an action over two queues goes on after a conflict, and says how much was done', async (t) => {
      const { shop, page } = await visit(t, { url });
      await matching(page, 133);
      await shop.run('dlq discard orders --group payment --kind undecodable --yes');
      await page.click('#discard');
      await page.click('#confirm-yes');
      await shows(page, '#job-text', /Discarded 130 of 133 dead letters.\s+orders.payment: someone else took 3/);
      await shows(page, '#empty', 'There are no dead letters');
      assert.deepEqual([await shop.count('payment'), await shop.count('shipping')], [0, 0]);
    });

    test('the page of groups shows a backlog, and pauses and resumes its group', async (t) => {
      const { shop, page } = await visit(t, { url });
      await shop.run('publish mail', 'a\nb\n');
      await page.click('text=Groups');
      const mail = page.locator('#groups tr', { hasText: 'mail/sender' });
      const figure = (title) => mail.locator(`[data-title="${title}"]`).textContent();
      assert.deepEqual([await figure('Backlog'), await figure('Instances'), await figure('State')], ['2', '0', 'not paused']);
      assert.match(await figure('Oldest'), name === 'rabbitmq' ? /^unknown$/ : /^\d+ s$/);
      const isPaused = async () => JSON.parse(await shop.run('status mail/sender --json')).paused;
      for (const [verb, next] of [['Pause', 'Resume'], ['Resume', 'Pause']]) {
        await mail.getByRole('button', { name: verb }).click();
        await page.click('#confirm-yes');
        await mail.getByRole('button', { name: next }).waitFor();
        assert.equal(await isPaused(), verb === 'Pause');
      }
      await page.click('#groups a:text("20")');
      await matching(page, 20);
    });
  });
}
