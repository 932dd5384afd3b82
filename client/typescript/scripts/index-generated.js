// Gives the generated messages one module, so that users need not know which file declares which.
import { readdirSync, writeFileSync } from "node:fs";

const files = readdirSync("src/gen/turnwire/v1").map((name) => name.replace(/\.ts$/, ".js"));
writeFileSync("src/gen/index.ts", files.map((name) => `export * from "./turnwire/v1/${name}";\n`).join(""));
