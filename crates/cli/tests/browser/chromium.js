import { execFileSync } from 'node:child_process';
import { chromium } from 'playwright-core';

/** Uses the system's Chromium, or the one that CHROMIUM names. */
export function launch() {
  const find = () => execFileSync('sh', ['-c', 'command -v chromium'], { encoding: 'utf8' }).trim();
  const args = ['--disable-gpu', '--disable-quic', '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost'];
  return chromium.launch({ executablePath: process.env.CHROMIUM ?? find(), args });
}
