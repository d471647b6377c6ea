// A sample API for the table `shops`. It knows nothing of seawall, and takes 300 ms so that a hit stands out.
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import pg from "pg";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL });
pool.on("error", (error) => console.error(error.message));

async function handle(request) {
  const id = request.url.match(/^\/shops\/(\d{1,9})$/)?.[1];
  if (request.method === "GET" && request.url === "/shops") {
    return (await pool.query("SELECT * FROM shops ORDER BY id")).rows;
  }
  if (request.method === "GET" && id) {
    return (await pool.query("SELECT * FROM shops WHERE id = $1", [id])).rows[0];
  }
  if (request.method === "PATCH" && id) {
    const name = new URLSearchParams(await text(request)).get("name");
    return (await pool.query("UPDATE shops SET name = coalesce($2, name) WHERE id = $1 RETURNING *", [id, name])).rows[0];
  }
}

createServer(async (request, response) => {
  await setTimeout(300);
  response.setHeader("Content-Type", "application/json");
  try {
    const found = await handle(request);
    response.statusCode = found ? 200 : 404;
    response.end(JSON.stringify(found ?? { error: "not found" }));
  } catch (error) {
    console.error(error.message);
    response.statusCode = 500;
    response.end(JSON.stringify({ error: "the query failed" }));
  }
}).listen(3000);
