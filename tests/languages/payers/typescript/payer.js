/** Hosts a refund tool for each of Node's usual clients: `node payer.js SERVER BANK`. */

import { text } from "node:stream/consumers";
import axios from "axios";
import Stripe from "stripe";
import { Client, tool } from "turnwire";

const [server, bank] = process.argv.slice(2);
const url = new URL("/v1/refunds", bank);
const stripe = new Stripe("sk_test_made_up", { protocol: "http", host: url.hostname, port: url.port, telemetry: false });

async function post(charge, callId, signal) {
  const body = new URLSearchParams({ charge });
  const response = await fetch(url, { method: "POST", body, headers: { "Idempotency-Key": callId }, signal });
  if (!response.ok) throw new Error(`The bank answered ${response.status}.`);
  return response.json();
}

const refunds = {
  with_stripe: ({ charge, timeout_ms }) => stripe.refunds.create({ charge }, { timeout: timeout_ms }),

  with_fetch: ({ charge, timeout_ms }, { callId }) => post(charge, callId, AbortSignal.timeout(timeout_ms)),

  with_fetch_and_abort({ charge, timeout_ms }, { callId }) {
    const controller = new AbortController();
    const timer = setTimeout(() => controller.abort(new Error("The bank is slow.")), timeout_ms);
    return post(charge, callId, controller.signal).finally(() => clearTimeout(timer));
  },

  async with_axios({ charge, timeout_ms }, { callId }) {
    const options = { headers: { "Idempotency-Key": callId }, timeout: timeout_ms };
    return (await axios.post(url.href, new URLSearchParams({ charge }), options)).data;
  },
};

const client = new Client(server);
await client.host(
  "shop",
  Object.entries(refunds).map(([name, run]) => tool({ name, description: "Refund a charge.", run })),
);
console.log("hosting");
await text(process.stdin);
await client.close();
