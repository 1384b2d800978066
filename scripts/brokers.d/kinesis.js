// One loopback endpoint: Kinesis requests go to kinesalite, and all others to ministack.
// usage: node kinesis.js PORT MINISTACK_PORT
// @ts-check
'use strict';
const { once } = require('node:events');
const http = require('node:http');
const { buffer } = require('node:stream/consumers');
const { setTimeout: sleep } = require('node:timers/promises');

const [port, ministackPort] = process.argv.slice(2).map(Number);
const host = '127.0.0.1';
// Each server closes idle connections by itself, which must not meet a request.
const agent = new http.Agent({ keepAlive: true, timeout: 2000 });
/** @type {http.Server} */
// @ts-expect-error It is installed outside the project.
const streams = require('kinesalite')({ createStreamMs: 0, deleteStreamMs: 0, updateStreamMs: 50, shardLimit: 10000 });

/**
 * @param {Pick<http.IncomingMessage, 'method' | 'url' | 'headers'>} request
 * @param {Buffer} body
 * @param {number} to
 * @returns {Promise<[http.IncomingMessage, Buffer]>}
 */
async function forward({ method, url: path, headers }, body, to) {
  const sized = { ...headers, 'content-length': body.length };
  const [answer] = await once(http.request({ host, port: to, method, path, headers: sized, agent }).end(body), 'response');
  return [answer, await buffer(answer)];
}

/**
 * kinesalite never answers when asked for an iterator at a time after a shard's last record.
 * @param {http.IncomingMessage} request
 * @param {Buffer} body
 * @param {number} to
 * @returns {Promise<Buffer>} The same request, or one for the shard's end if that is where the time falls.
 */
async function answerable({ headers }, body, to) {
  const { Timestamp, ...wanted } = JSON.parse(String(body));
  if (wanted.ShardIteratorType !== 'AT_TIMESTAMP' || Timestamp * 1000 > Date.now()) return body;
  const ask = async (/** @type {string} */ action, /** @type {object} */ input) => {
    const asking = { method: 'POST', url: '/', headers: { ...headers, 'x-amz-target': `Kinesis_20131202.${action}` } };
    return JSON.parse(String((await forward(asking, Buffer.from(JSON.stringify(input)), to))[1]));
  };
  let { ShardIterator } = await ask('GetShardIterator', { ...wanted, ShardIteratorType: 'TRIM_HORIZON' });
  while (ShardIterator) {
    const { Records, NextShardIterator } = await ask('GetRecords', { ShardIterator });
    if (Records.at(-1)?.ApproximateArrivalTimestamp >= Timestamp) return body;
    ShardIterator = Records.length && NextShardIterator;
  }
  return Buffer.from(JSON.stringify({ ...wanted, ShardIteratorType: 'LATEST' }));
}

// An empty read moves kinesalite's iterator to the present millisecond, past a record that is stored
// during the read or within that millisecond. So its requests take turns, and a write waits for the next.
/** @type {Promise<unknown>} */
let turn = Promise.resolve();
let readAt = 0;

/**
 * @param {http.IncomingMessage} request
 * @param {Buffer} body
 * @returns {Promise<[http.IncomingMessage, Buffer]>}
 */
function route(request, body) {
  const target = String(request.headers['x-amz-target']);
  if (!target.startsWith('Kinesis_')) return forward(request, body, ministackPort);
  const answered = turn.then(async () => {
    while (target.includes('.PutRecord') && Date.now() <= readAt) await sleep(1);
    const to = /** @type {import('node:net').AddressInfo} */ (streams.address()).port;
    const answer = await forward(request, target.endsWith('.GetShardIterator') ? await answerable(request, body, to) : body, to);
    if (target.endsWith('.GetRecords')) readAt = Date.now();
    return answer;
  });
  turn = answered.catch(() => {});
  return answered;
}

const front = http.createServer({ keepAliveTimeout: 60000 }, async (request, response) => {
  try {
    const [answer, body] = await route(request, await buffer(request));
    const { connection, 'keep-alive': keepAlive, ...headers } = answer.headers;
    response.writeHead(answer.statusCode ?? 502, headers).end(body);
  } catch (error) {
    console.error(error);
    response.destroy();
  }
});
streams.listen(0, host, () => front.listen(port, host));
