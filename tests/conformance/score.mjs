// Starts the suite's server and seawall on loopback, runs the tests and lists those that fail.

import { spawn } from 'node:child_process'
import { on } from 'node:events'
import { createRequire } from 'node:module'
import net from 'node:net'
import path from 'node:path'
import { createInterface } from 'node:readline'

const TARGETS = { required: 135, optimal: 60 }
const [binary, folder] = process.argv.slice(2)
const suite = path.resolve(folder, 'node_modules/http-cache-tests')

async function startOrigin () {
  Object.assign(process.env, { npm_config_protocol: 'http', npm_config_port: '0', npm_config_pidfile: '/dev/null' })
  // The suite's server would bind every interface.
  const listen = net.Server.prototype.listen
  const port = new Promise(resolve => {
    net.Server.prototype.listen = function () {
      return listen.call(this, 0, '127.0.0.1', () => resolve(this.address().port))
    }
  })
  await import(`${suite}/server/server.mjs`)
  return port
}

async function startSeawall (port) {
  const seawall = spawn(binary, ['--upstream', `http://127.0.0.1:${port}`, '--listen', '127.0.0.1:0'])
  process.on('exit', () => seawall.kill('SIGKILL'))
  for await (const [line] of on(createInterface(seawall.stderr), 'line')) {
    const { message, address } = JSON.parse(line)
    if (message === 'listening') return address
  }
}

const address = await startSeawall(await startOrigin())
const { runTests, getResults } = await import(`${suite}/client/runner.mjs`)
const { default: groups } = await import(`${suite}/tests/index.mjs`)
await runTests(groups, createRequire(`${suite}/`)('node-fetch'), false, `http://${address}`)

const results = getResults()
const tests = groups.flatMap(group => group.tests).filter(test => !test.browser_only)
const dependencies = id => tests.find(test => test.id === id)?.depends_on ?? []
// As in the suite's own report, a test passes only if those that it depends on do.
const passes = id => results[id] === true && dependencies(id).every(passes)

let missed = false
for (const [kind, target] of Object.entries(TARGETS)) {
  const ofKind = tests.filter(test => (test.kind ?? 'required') === kind)
  const failed = ofKind.filter(test => !passes(test.id))
  for (const { id } of failed) {
    const why = results[id] === true ? `depends on ${dependencies(id).filter(other => !passes(other))}` : results[id]?.[1]
    console.log(`  ${id}: ${why}`)
  }
  const passed = ofKind.length - failed.length
  console.log(`${kind}: ${passed} of ${ofKind.length}, target ${target}`)
  missed ||= passed < target
}
process.exit(missed ? 1 : 0)
