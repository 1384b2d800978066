// Takes pictures of the console: node screenshots.js FOLDER. `overview-light.png` is the README's.

import { launch } from './chromium.js';
import { Shop } from './shop.js';

const [shop, browser] = [await new Shop().stock(3000), await launch()];
const address = await shop.serve();
for (const colorScheme of ['light', 'dark']) {
  const page = await browser.newPage({ colorScheme, viewport: { width: 1360, height: 800 } });
  const shoot = (name) => page.screenshot({ path: `${process.argv[2]}/${name}-${colorScheme}.png` });
  await page.goto(address);
  await page.locator('#rows button').first().waitFor();
  await shoot('overview');
  await page.locator('#rows button', { hasText: 'invalid type' }).first().click();
  await page.locator('#detail .payload').waitFor();
  await shoot('detail');
  await page.keyboard.press('e');
  await page.fill('#editor', (await page.inputValue('#editor')).replace('"20,34"', '20.34'));
  await page.locator('#diff .added').waitFor();
  await shoot('edit');
  await page.click('#edit-cancel');
  await page.click('#detail-close');
  await page.click('#replay');
  await shoot('confirm');
  await page.keyboard.press('Escape');
  await page.setViewportSize({ width: 390, height: 1400 });
  await shoot('narrow');
  await page.locator('#rows button').first().click();
  await page.locator('#detail .payload').waitFor();
  await shoot('narrow-detail');
  await page.goto(`${address}groups`);
  await page.locator('#groups tr').first().waitFor();
  await shoot('narrow-groups');
  await page.setViewportSize({ width: 1360, height: 400 });
  await shoot('groups');
}
await Promise.all([browser.close(), shop.close()]);
