-- Lengthens a backend's pause if this replica has been told of a longer one, and reads it.
--
-- KEYS[1]  holds "END RAMP": when the pause ends, in milliseconds on this server's clock, and the length of its ramp.
-- ARGV     what is left of the replica's own pause, or 0, and its ramp, in milliseconds.
-- Reply    END, what is left until then (negative on the ramp), and RAMP; all 0 if there is no pause.

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local ends, ramp = string.match(redis.call('MGET', KEYS[1])[1] or '', '^(%d+) (%d+)$')
ends, ramp = tonumber(ends) or 0, tonumber(ramp) or 0

local left, own_ramp = tonumber(ARGV[1]), tonumber(ARGV[2])
if left > 0 and now + left > ends then
    ends, ramp = now + left, own_ramp
    redis.call('SETEX', KEYS[1], math.ceil((left + ramp) / 1000), string.format('%d %d', ends, ramp))
end
if ends == 0 then
    return {0, 0, 0}
end
return {ends, ends - now, ramp}
