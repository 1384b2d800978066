// Opens a console in the browser, for one test.

import assert from 'node:assert/strict';
import { after } from 'node:test';

import { launch } from './chromium.js';
import { Shop } from './shop.js';

export const browser = await launch();
after(() => browser.close());

/** The shop has 113 dead letters in `payment` and 20 in `shipping`. */
export async function visit(t, { url, flags = [] } = {}) {
  const shop = await new Shop(url).stock(100);
  const [address, context, errors] = [await shop.serve(...flags), await browser.newContext(), []];
  context.setDefaultTimeout(60_000);
  context.on('weberror', (error) => errors.push(error.error()));
  context.on('request', (asked) => asked.url().startsWith(address) || errors.push(asked.url()));
  t.after(async () => {
    await Promise.all([context.close(), shop.close()]);
    assert.deepEqual(errors, []);
  });
  const page = await context.newPage();
  await page.goto(address);
  return { shop, page, address, context };
}

export const shows = (page, selector, text) => page.locator(selector, { hasText: text }).first().waitFor();
export const matching = (page, count) => shows(page, 'body:not(.is-stale) #scope', new RegExp(`^${count} dead letters?$`));
