-- Reads a backend's pause, after it has applied what the replica has to say.
--
-- KEYS[1]  holds "END RAMP": when the pause ends, in milliseconds on this server's clock, and the length of its ramp.
-- ARGV     in milliseconds: the most that may be left of it and of its ramp, or 0 for any length; then what is left
--          of the replica's own pause, or 0, and that one's ramp.
-- Reply    END, what is left until then (negative on the ramp), and RAMP; all 0 if there is no pause.

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local stored, ramp = string.match(redis.call('MGET', KEYS[1])[1] or '', '^(%d+) (%d+)$')
stored, ramp = tonumber(stored) or 0, tonumber(ramp) or 0
-- A number this large is damage, and would overflow in the reply.
if math.max(stored, ramp) >= 2 ^ 50 then stored, ramp = 0, 0 end

local ends, most, left = stored, tonumber(ARGV[1]), tonumber(ARGV[3])
if most > 0 and now + most < ends then
    ends, ramp = now + most, tonumber(ARGV[2])
end
if left > 0 and now + left > ends then
    ends, ramp = now + left, tonumber(ARGV[4])
end
if ends == 0 then
    return {0, 0, 0}
elseif ends ~= stored then
    redis.call('SETEX', KEYS[1], math.ceil((ends - now + ramp) / 1000), string.format('%d %d', ends, ramp))
end
return {ends, ends - now, ramp}
