-- Runs the requests in order, and writes what has changed.
--
-- An action's `size` tells what it is on: it is false for a bucket or a receipt, and otherwise the bytes of one
-- entry of its tally, which are 24 only for places in flight.
local tally_action, open_tally, take_tokens, correct_tally, timing, save_tally
local actions, at = {}, 1
while at <= #ARGV[1] do
  local op, kind, a, b, c, d, e, f, g
  op, kind, a, b, c, d, e, f, g, at = unpack_struct(ACTION, ARGV[1], at)
  if kind >= WINDOW and not tally_action then
    tally_action, open_tally, take_tokens, correct_tally, timing, save_tally = load_tallies()
  end
  actions[#actions + 1] = (kind < WINDOW and bucket_action or tally_action)(op, kind, a, b, c, d, e, f, g)
end

-- Whether a step on a bucket or a receipt lets its request run.
local function tolerates(k, action)
  if action.op == RECEIPT then return action.whole > (tonumber(stored[k]) or 0) end
  local over = wholes[k] - action.bound
  return action.op ~= TAKE or over < 0 or (over == 0 and parts[k] <= action.bound_part)
end

local requests, found, count, next_id = { string.byte(ARGV[2], 1, -1) }, { now }, 1, 1
-- By step on a tally: where its reading is in `found`.
local readings = {}
at = 1
while requests[at] do
  local times, first, last = requests[at], at + 2, at + 2 * requests[at + 1]
  at = last + 2
  -- `runs` is how often the request has run, and `has_tally` whether a step is on a tally.
  local fits, runs, has_tally = true, 0, false
  for step = first, last, 2 do
    local k, action = requests[step], actions[requests[step + 1]]
    if action.size then
      local used = open_tally(k, action)
      found[count + 1], readings[step], count, has_tally = used, count + 1, count + (action.size == 24 and 1 or 4), true
      if action.op == TAKE and used > action.bound then
        fits = false
      elseif action.op == TAKE and times > 1 and action.whole > 0 then
        times = math.min(times, floor((action.bound - used) / action.whole) + 1)
      end
    else
      local whole, part = open(k, action)
      if held[k] then
        whole, part = above_held(k, action, whole, part)
        lowest[k] = math.min(lowest[k] or whole, whole)
      end
      wholes[k], parts[k] = whole, part
      if held[k] and action.op == TAKE and action.whole + above_held(k, action, 0, 0) > action.room then
        -- A cost that does not fit beside the leases must wait for their end, however fast the rest drains.
        whole = math.max(whole, math.ceil(action.room - action.whole + held_until[k] - now))
        if whole < action.bound then wholes[k] = whole elseif whole > wholes[k] then fits = false end
      end
      found[count + 1], found[count + 2], count = whole, part, count + 2
      if whole >= action.bound then fits = fits and tolerates(k, action) end
    end
  end
  while fits and runs < times do
    runs = runs + 1
    for step = first, last, 2 do
      local k, action = requests[step], actions[requests[step + 1]]
      if not action.size then
        if action.op == TAKE then add(k, action.whole, action.part, action.ticks) else correct(k, action) end
        if runs < times then fits = fits and tolerates(k, action) end
      end
    end
  end
  -- A tally is changed once for all runs, because each change copies its entries.
  for step = first, has_tally and last or 0, 2 do
    local k, action, id = requests[step], actions[requests[step + 1]], nil
    if action.size then
      if action.size == 24 then id, next_id = unpack_struct('<d', ARGV[3], next_id) end
      if action.op == TAKE then
        take_tokens(k, action, runs * action.whole, id)
      elseif runs > 0 then
        correct_tally(k, action, id)
      end
      if not id then
        local own = readings[step]
        found[own + 1], found[own + 2], found[own + 3] = timing(k, action)
      end
    end
  end
end

for k = 1, #KEYS do
  if dirty[k] then
    if owners[k].size then save_tally(k) else save_bucket(k) end
  end
end
if deleted[1] then call('DEL', unpack(deleted)) end

return pack('<' .. string.rep('d', count), unpack(found))
